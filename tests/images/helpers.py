import io

import numpy as np
import PIL.Image
import torch

from rwkv_rlhf.models.vision.model import Vision
from rwkv_rlhf.support.images import as_image
from tests.helpers import noised, tiny_rwkv

VISION = {"model.vision": "scratch", "model.image_size": 16}


def picture(seed, size=(12, 9)):
    rng = np.random.default_rng(seed)
    return PIL.Image.fromarray(rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def uri(seed):
    return as_image(encoded(picture(seed))).source


def shown(seed, text="What is this?"):
    return [{"role": "user", "content": text, "images": [uri(seed)]}]


def every_mode(folder):
    """The names of a file in each."""
    rotated = PIL.Image.Exif()
    rotated[0x0112] = 6
    ramp = PIL.Image.fromarray(np.arange(0, 64800, 600, dtype=np.uint16).reshape(9, 12))
    files = {
        "rgba.png": encoded(picture(0).convert("RGBA")),
        "palette.gif": encoded(picture(1).convert("P"), "GIF", transparency=0),
        "grey.png": encoded(picture(2).convert("L")),
        "cmyk.jpg": encoded(picture(3).convert("CMYK"), "JPEG"),
        "16-bit.png": encoded(ramp),
        "rotated.jpg": encoded(picture(4), "JPEG", exif=rotated),
    }
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return list(files)


def with_vision(model=None, source="scratch", image_size=16, tokens=None):
    model = model or tiny_rwkv()
    model.attach_vision(
        noised(Vision.new(str(source), image_size, tokens, model.architecture.width))
    )
    return model


def tiny_encoder(folder, kind):
    """A random Hugging Face encoder of 16 patches; with a text tower, if that kind has one."""
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2}
    vision = sizes | {"image_size": 16, "patch_size": 4, "hidden_dropout_prob": 0.3}
    towers = {"vision_config": vision, "text_config": sizes}
    config = transformers.AutoConfig.for_model(
        kind, **towers if kind in ("clip", "siglip") else vision
    )
    with torch.random.fork_rng():
        (model := transformers.AutoModel.from_config(config)).save_pretrained(folder)
    processor = transformers.ViTImageProcessorPil(
        size={"height": 16, "width": 16},
        resample=3,
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.2, 0.3, 0.25],
    )
    processor.save_pretrained(folder)
    return getattr(model, "vision_model", model).eval(), processor
