import shutil

import pytest
import torch

from rwkv_rlhf import RWKV, Policy, RewardConfig, RewardModel
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.tokenized.examples import encode
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.generation.decoding import prefill
from rwkv_rlhf.models import load_backbone_mmap
from rwkv_rlhf.models.log_probs import pack_examples, response_log_probs
from rwkv_rlhf.models.reward import scoring
from rwkv_rlhf.models.vision import pixels
from rwkv_rlhf.models.vision.model import Vision
from rwkv_rlhf.support.images import as_image
from rwkv_rlhf.text import as_text
from tests.helpers import noised, tiny_rwkv, tiny_transformer
from tests.images.helpers import picture, shown, tiny_encoder, with_vision

CPU = torch.device("cpu")


def example(model, seed, *replies):
    return encode(
        Record(as_text(shown(seed, "Say what <image> is.")), replies), model.chat_format, False
    )


def test_it_equals_llava(tmp_path):
    """Its encoder, our projector, and its language model, on the pixels of its processor."""
    import transformers

    causal = tiny_transformer(tmp_path / "text", "llama", tie_word_embeddings=False)
    tower, processor = tiny_encoder(tmp_path / "clip", "clip")
    model = with_vision(load_backbone_mmap(tmp_path / "text"), tmp_path / "clip")
    settings = {"image_token_id": 256, "vision_feature_layer": -1}
    config = transformers.LlavaConfig(
        vision_config=tower.config, text_config=causal.config, **settings
    )
    llava = transformers.LlavaForConditionalGeneration(config).eval()
    llava.model.language_model, llava.lm_head = causal.model, causal.lm_head
    tower.load_state_dict(model.vision.encoder.model.state_dict())
    llava.model.vision_tower, llava.model.multi_modal_projector = tower, model.vision.projector
    llava.config.image_token_id = 5  # which the text does not have

    batch = pack_examples([own := example(model, 0, "A cat.")], CPU)
    tokens = torch.from_numpy(own.sequences()[0][None, :, 0])
    assert 5 not in tokens
    inputs = processor(picture(0), return_tensors="pt")
    expected = llava(input_ids=tokens.where(tokens >= 0, 5), **inputs).logits[0]
    torch.testing.assert_close(
        model.head(model.hidden_states(batch)[0]), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("kind", ["siglip", "dinov2", "vit"])
def test_an_encoder_gives_its_patches_and_the_folder_needs_nothing_else(kind, tmp_path):
    tower, processor = tiny_encoder(tmp_path / "encoder", kind)
    vision = Vision.new(str(tmp_path / "encoder"), None, None, 16).train()
    ours = vision.preprocessing.load([as_image(picture(0))], CPU)
    expected = tower(**processor(picture(0), return_tensors="pt")).last_hidden_state[0, -16:]
    torch.testing.assert_close(vision.encoder(ours)[0].flatten(1).T, expected, atol=1e-5, rtol=0)

    model = with_vision(source=tmp_path / "encoder", image_size=24, tokens=4)
    model.save_pretrained(tmp_path / "model")
    shutil.rmtree(tmp_path / "encoder")
    loaded, examples = RWKV.from_pretrained(tmp_path / "model"), [example(model, 0, "a")]
    assert torch.equal(*(response_log_probs(each, examples, CPU) for each in (model, loaded)))
    loaded.vision.set_trainable(trains_encoder=True)
    response_log_probs(loaded, examples, CPU).backward()
    assert all(x.grad is not None for x in loaded.parameters() if x.requires_grad)


def test_an_image_is_encoded_and_read_once_and_never_taken_for_another():
    model, encoded = with_vision(image_size=40), []
    model.vision.encoder.register_forward_pre_hook(lambda _, x: encoded.append(len(x[0])))
    examples = [example(model, 0, "a", "bb"), example(model, 1, "a"), example(model, 0, "c")]
    together = response_log_probs(model, examples, CPU)
    assert encoded == [2] and len(pack_examples(examples, CPU).images.positions) == 2 * 25
    cases = [(0, "a"), (0, "bb"), (1, "a"), (0, "c")]
    alone = torch.cat([response_log_probs(model, [example(model, *x)], CPU) for x in cases])
    torch.testing.assert_close(together, alone)
    assert abs(together[0] - together[2]) > 1e-3
    weight = model.vision.encoder.layers[0].weight
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), weight)[0] for x in (together, alone)), atol=1e-4, rtol=1e-3
    )


def test_generation_and_scoring_may_read_an_image_in_pieces(tmp_path, monkeypatch):
    (model := with_vision(image_size=40)).save_pretrained(tmp_path / "policy")
    reward = noised(RewardModel(RewardConfig(), with_vision(image_size=40)))
    scores = reward.score(shown(0), ["a", "b"])
    monkeypatch.setattr(prefill, "MAX_TOKENS_IN_A_PASS", 7)
    monkeypatch.setattr(scoring, "TOKENS", 7)
    torch.testing.assert_close(reward.score(shown(0), ["a", "b"]), scores)
    assert reward.trace(shown(0), "a").scores[-1] == pytest.approx(float(scores[0]), abs=1e-5)

    picture(1).save(tmp_path / "1.png")
    policy = Policy.from_pretrained(tmp_path / "policy")
    for seed, image in ((0, picture(0)), (1, tmp_path / "1.png")):  # with the first in the cache
        parts = ["Say what ", {"type": "image", "image": image}, " is."]
        ((reply,),) = policy.generate(
            [[{"role": "user", "content": parts}]], max_new_tokens=1, temperature=0
        )
        hidden = model.hidden_states(pack_examples([own := example(model, seed, "a")], CPU))[0]
        expected = model.head(hidden[len(own.prompt) - 1][None]).log_softmax(-1).max()
        assert reply.log_probs == pytest.approx([expected.item()], abs=1e-5)


def test_the_cache_of_pixels_is_bounded(monkeypatch):
    monkeypatch.setattr(pixels, "MAX_CACHED_BYTES", 5 * 3 * 8 * 8)
    images = [as_image(picture(seed)) for seed in range(20)]
    assert len(pixels.Preprocessing(8).load(images, CPU)) == 20
    assert len(pixels._loader()._cached) == 5


def test_what_cannot_see_says_so(tmp_path):
    with pytest.raises(UserError, match="no vision encoder"):
        RewardModel(RewardConfig(), tiny_rwkv()).score(shown(0), "a")
    torch.save(with_vision().state_dict(), tmp_path / "bare.pth")
    with pytest.raises(UserError, match="only a model folder"):
        RWKV.from_pretrained(tmp_path / "bare.pth")
    tiny_transformer(tmp_path / "text")
    for source, size, tokens, message in [
        (tmp_path / "text", None, None, "not a vision transformer"),
        ("scratch", 20, None, "multiple of 8"),
        ("scratch", 32, 8, "a square number, and at most 16"),
    ]:
        with pytest.raises(UserError, match=message):
            Vision.new(str(source), size, tokens, 16)
