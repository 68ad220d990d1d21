import json
import struct
import zlib
from pathlib import Path

import datasets
import numpy as np
import PIL.Image
import pytest

from rwkv_rlhf.data.dataset import load_dataset
from rwkv_rlhf.data.record import Record
from rwkv_rlhf.data.schemas.kinds import PREFERENCE, PROMPT_ONLY, SUPERVISED
from rwkv_rlhf.data.schemas.reader import read_records
from rwkv_rlhf.data.tokenized.examples import Truncation, encode, truncate
from rwkv_rlhf.errors import UserError
from rwkv_rlhf.options.run import DataOptions
from rwkv_rlhf.support.images import as_image
from rwkv_rlhf.support.imports import PythonObject
from rwkv_rlhf.text import ByteTokenizer, ChatFormat, as_text
from rwkv_rlhf.text.image_marks import decode_with_marks, images_in
from tests.helpers import CHAT_ML, flags, run, write_rows
from tests.images.helpers import VISION, encoded, picture, shown, uri

FORMAT = ChatFormat(ByteTokenizer(), "chat", 2, image_tokens=9)


def viewed(image, kind="PNG", **options):
    return np.asarray(as_image(encoded(image, kind, **options)).load()).tolist()


def test_every_mode_is_read_as_a_viewer_shows_it():
    def row(mode, *pixels):
        (image := PIL.Image.new(mode, (len(pixels), 1))).putdata(pixels)
        return image

    white, black, grey = [255] * 3, [0] * 3, [128] * 3
    assert viewed(row("RGBA", (0, 0, 0, 0), (255, 0, 0, 128))) == [[white, [255, 127, 127]]]
    assert viewed(row("LA", (0, 0), (128, 255))) == [[white, grey]]
    (palette := row("P", 0, 1)).putpalette([0, 0, 0, 0, 0, 200])
    assert viewed(palette, transparency=0) == [[white, [0, 0, 200]]]
    assert viewed(row("CMYK", (255, 0, 0, 0), (0, 0, 0, 255)), "TIFF") == [[[0, 255, 255], black]]
    assert viewed(row("I;16", 0, 32896, 65535)) == [[black, grey, white]]
    assert viewed(row("F", 0, 0.502, 1), "TIFF") == [[black, grey, white]]
    assert viewed(row("1", 0, 255)) == [[black, white]]
    (exif := PIL.Image.Exif())[0x0112] = 6  # turn it clockwise, so its left is at the top
    assert viewed(row("L", 0, 255), exif=exif) == [[black], [white]]


def huge_png(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    return (whole := encoded(picture(0)))[:8] + chunk + whole[33:]


def test_each_bad_image_is_named_before_the_first_step(sft, tmp_path, error_of, capsys):
    (tmp_path / "good.png").write_bytes(encoded(picture(0)))
    (tmp_path / "cut.jpg").write_bytes(encoded(picture(0, (99, 99)), "JPEG")[:-900])
    (tmp_path / "page.png").write_text("<html>")
    (tmp_path / "large.png").write_bytes(huge_png(10_000))
    (tmp_path / "bomb.png").write_bytes(huge_png(60_000))
    names = ["good.png", "absent.png", "cut.jpg", "page.png", "large.png", "bomb.png"]
    rows = [{"prompt": "q", "response": "a", "image": name} for name in names]
    options = sft | VISION | {"data.train": write_rows(tmp_path / "x.jsonl", rows)}
    message = error_of("sft", *flags(options))
    for line, cause in enumerate(["missing", "damaged", "format", "pixels", "pixels"], 2):
        (own,) = (text for text in message.split("line ") if text.startswith(f"{line}:"))
        assert names[line - 1] in own and cause in own
    run("sft", options := options | {"data.on_error": "skip", "trainer.max_steps": 1})
    assert "Data: 1 records" in capsys.readouterr().err
    (tmp_path / "absent.png").write_bytes(encoded(picture(1)))  # which the cache must notice
    run("sft", options | {"overwrite": True})
    assert "Data: 2 records" in capsys.readouterr().err
    assert "--model.vision" in error_of(
        "sft", *flags(sft | {"data.train": options["data.train"], "overwrite": True})
    )


def user(*parts, **fields):
    return {"role": "user", "content": parts[0] if len(parts) == 1 else list(parts), **fields}


REPLY, TEXT, SLOT = (
    {"role": "assistant", "content": "a"},
    {"type": "text", "text": "q"},
    {"type": "image"},
)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q<image>", "response": "a", "images": ["0.png"]}, "q<image>"),
        ({"prompt": "q", "response": "a", "image": "0.png"}, "<image>q"),
        ({"image": uri(0), "text": "a"}, "<image>"),
        ({"messages": [user(TEXT, SLOT | {"text": None}), REPLY], "images": ["0.png"]}, "q<image>"),
        ({"messages": [user(SLOT | {"image": "0.png"}, TEXT), REPLY]}, "<image>q"),
        (
            {"messages": [user({"type": "image_url", "image_url": {"url": uri(0)}}, TEXT), REPLY]},
            "<image>q",
        ),
        ({"messages": [user("q", images=["0.png"]), REPLY]}, "<image>q"),
        (
            {"prompt": "<image>q<image>", "response": "a", "images": "['0.png', '1.png']"},
            "<image>q<image>",
        ),
        (
            {
                "messages": [user("<image>"), REPLY, user("<image>"), REPLY],
                "images": ["0.png", "1.png"],
            },
            "<image>",
        ),
        ({"prompt": "q", "response": "a", "images": None}, "q"),
    ],
)
def test_the_layouts(row, expected, tmp_path):
    for seed in range(2):
        (tmp_path / f"{seed}.png").write_bytes(encoded(picture(seed)))
    (record,) = read_records(str(write_rows(tmp_path / "data.jsonl", [row])), SUPERVISED)
    assert (record.prompt if expected == "q" else record.prompt[0].content) == expected
    found = [image.load() for image in images_in(record.prompt, *record.responses)]
    assert found == [picture(seed) for seed in range(max(str(row).count(".png"), expected != "q"))]
    assert as_text(record.as_json()["prompt"]) == record.prompt


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<image><image>", "images": [uri(0)]}, "2 <image> mark.s. for 1 image"),
        ({"prompt": "<image>", "images": []}, "1 <image> mark.s. for 0 image"),
        ({"prompt": [user(SLOT, TEXT)]}, "no image for it"),
        ({"prompt": "q", "image": "http://127.0.0.1:9/a.png"}, "not fetched"),
        ({"prompt": [REPLY | {"images": [uri(0)]}, user("q")]}, "only the user"),
        ({"prompt": "q", "image": "data:image/png;base64,A"}, "not base64"),
    ],
)
def test_a_wrong_record_says_why(row, message):
    with pytest.raises(UserError, match=message):
        read_records([PythonObject([row])], PROMPT_ONLY)


def test_datasets_parquet_and_pillows_objects(tmp_path):
    rows = [{"prompt": "q", "chosen": "a", "rejected": "b", "images": [picture(n)]} for n in (0, 1)]
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet(tmp_path / "data.parquet")
    for source in (str(tmp_path / "data.parquet"), PythonObject(dataset), PythonObject(rows)):
        records = read_records([source], PREFERENCE, keep=True)
        assert [x.prompt[0].images[0].load() for x in records] == [picture(0), picture(1)]
        assert json.dumps(records[0].columns)


def test_a_mark_with_no_image_is_text_and_a_template_keeps_the_images():
    assert min(FORMAT.encode_prompt("<image>", True)) == 0
    for chat_format in (FORMAT, FORMAT.with_settings(jinja=CHAT_ML)):
        later = as_text([REPLY, *shown(1, "x<image>"), REPLY])
        *_, whole = encode(Record(as_text(shown(0)), (later,)), chat_format, False).sequences()
        text = decode_with_marks(whole[:, 0].tolist(), chat_format.tokenizer)
        assert "<image>What is this?" in text and "x<image>" in text
        assert len(set(whole[whole[:, 0] < 0, 0])) == 18 and not whole[whole[:, 0] < 0, 1].any()


@pytest.mark.parametrize("keep_eos", [False, True])
def test_no_length_cuts_through_an_image(keep_eos):
    later = as_text([REPLY, *shown(1), REPLY])
    whole = encode(Record(as_text(shown(0, "So, <image> is what?")), (later,)), FORMAT, keep_eos)
    counts = set()
    for length in range(13, whole.num_tokens + 1):
        (tokens,) = (cut := truncate(whole, Truncation(length, keep_eos))).sequences()
        assert len(tokens) <= length and (cut.prompt[:, 0] < 0).sum() == 9
        counts.add(int((tokens[:, 0] < 0).sum()))
    assert counts == {9, 18}
    with pytest.raises(UserError, match=r"data\.max_length"):
        truncate(whole, Truncation(12, keep_eos))


def test_the_split_tells_prompts_apart_by_their_image_and_the_cache_by_its_folder(tmp_path):
    digests = []
    for offset in (0, 10):
        (folder := Path(tmp_path, f"{offset}")).mkdir()
        for number in range(5):
            (folder / f"{number}.png").write_bytes(encoded(picture(offset + number)))
        rows = [{"prompt": "q", "response": "a", "image": f"{n % 5}.png"} for n in range(10)]
        path = write_rows(folder / "data.jsonl", rows)
        options = DataOptions(train=[str(path)], val_fraction=0.2, cache_dir=f"{tmp_path}/cache")
        data = load_dataset(options, SUPERVISED, FORMAT, Truncation(99, False))
        train, val = ({*(key for x in part for key in x.images)} for part in (data.train, data.val))
        assert (len(train), len(val), train & val) == (4, 1, set())
        digests.append(data.digest)
    assert digests[0] != digests[1]
