import pytest

from sparkloom import ImageClassification
from sparkloom.data import media
from sparkloom_protos.errors import DataError
from tests.server.tasks.vision.pictures import file_of, noise, opened


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def test_each_sub_folder_is_a_class(tmp_path):
    write(tmp_path, "dog/b.PNG", "cat/2024/a.jpg", "cat/z.webp")
    write(tmp_path, "cover.jpg", "cat/notes.txt", "cat/._z.webp", ".cache/x.png", "__MACOSX/cat/z.webp")
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    assert media.image_folder(tmp_path, image="photo", label="animal").to_pydict() == {
        "photo": [b"cat/2024/a.jpg", b"cat/z.webp", b"dog/b.PNG"],
        "animal": ["cat", "cat", "dog"],
    }


def test_a_folder_without_classes_is_refused(tmp_path):
    write(tmp_path, "a.jpg")
    with pytest.raises(DataError, match="no images in sub-folders"):
        media.image_folder(tmp_path)
    with pytest.raises(DataError, match="not a folder"):
        media.image_folder(tmp_path / "missing")


def test_a_folder_past_the_limit_is_refused_unread(tmp_path):
    write(tmp_path, "cat/a.jpg")
    with (tmp_path / "cat/a.jpg").open("wb") as file:
        file.truncate(media.MAX_FOLDER_BYTES + 1)
    with pytest.raises(DataError, match="binaryFile"):
        media.image_folder(tmp_path)


def test_predict_takes_bytes_paths_and_pil_images(tmp_path):
    file, path = file_of(noise(4, 4)), tmp_path / "a.png"
    path.write_bytes(file)
    given = [file, bytearray(file), path, str(path), {"bytes": None, "path": str(path)}, None, noise(4, 4)]
    *files, missing, from_pil = ImageClassification._prepare_inputs(given)
    assert files == [file] * 5
    assert missing is None
    assert opened(from_pil).tobytes() == noise(4, 4).tobytes()


@pytest.mark.parametrize(("value", "message"), [("no/such.png", "no/such.png"), (3, "not int")])
def test_what_is_no_image_is_named(value, message):
    with pytest.raises(DataError, match=message):
        media.image_bytes(value)
