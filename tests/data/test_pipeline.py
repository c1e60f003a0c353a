import keras
import numpy as np
import pytest
from PIL import Image

from keras_vit import ViTConfig, data, evaluation
from keras_vit.backend.tf_data import tf
from keras_vit.data import pipeline
from keras_vit.data.sources import streams
from keras_vit.images.resizing import resize
from tests import reference
from tests.helpers import arrays, close, colour_folder, photo, pixels, tiny, trained
from tests.scenes import scenes

pytestmark = pytest.mark.any_backend

CONFIG = ViTConfig(image_size=(16, 24), patch_size=8, num_classes=3)


def test_each_whole_pass_that_the_package_starts_is_without_tf_datas_tuning(monkeypatch):
    """On busy cores, the tuning thread can hold up the end of a pass for a minute."""
    tuning, start = [], tf.data.Dataset.__iter__

    def watched(dataset):
        if not 0 <= dataset.cardinality() <= streams.FIRST:
            tuning.append(dataset.options().autotune.enabled)
        return start(dataset)

    monkeypatch.setattr(tf.data.Dataset, "__iter__", watched)
    images, masks = scenes(count := streams.FIRST + 1, (16, 16))
    for task, labels in (("classification", np.arange(count) % 3), ("segmentation", masks)):
        model = trained(tiny(task=task, num_layers=1))
        stream = tf.data.Dataset.from_tensor_slices((images, labels))
        next(iter(data.prepare(stream, model, 1, training=True).map(lambda images, _: images)))
        evaluation.evaluate(model, stream, verbose=False)
    assert set(tuning) == {False}


def collect(batches):
    parts = list(batches.as_numpy_iterator())
    return keras.tree.map_structure(lambda *arrays: np.concatenate(arrays), *parts)


@pytest.mark.parametrize(
    "settings",
    [{}, {"interpolation": "bicubic", "crop_fraction": 0.875}, {"channels": 1, "crop_fraction": 1}],
)
def test_the_pipeline_resizes_as_pillow_does(settings, tmp_path):
    config, exif = CONFIG.replace(**settings), Image.Exif()
    exif[0x0112] = 6
    photo(90, 61).save(tmp_path / "a.jpg")
    photo(40, 130, 1).save(tmp_path / "b.jpg", exif=exif)
    photo(10, 12, 2).save(tmp_path / "c.png")
    photo(50, 50, 3).convert("L").save(tmp_path / "d.jpg")
    photo(50, 50, 4).convert("CMYK").save(tmp_path / "e.jpg")
    photo(16, 24, 5).save(tmp_path / "f.webp")
    split = data.load(tmp_path, validation_fraction=0).train
    expected = [resize(data.read_image(path), config) for path in sorted(tmp_path.iterdir())]
    close(collect(data.prepare(split, config, 4)).astype(int), expected, 1)


def numbered(count):
    """Class-sorted images whose first two channels spell their index."""
    index = np.arange(count)
    colours = np.stack([index // 256, index % 256, index * 0], axis=-1).astype("uint8")
    return np.tile(colours[:, None, None], (1, 4, 4, 1)), index * 3 // count


@pytest.mark.parametrize("kind", ["arrays", "stream", "large_stream"])
def test_class_sorted_data_is_truly_shuffled(kind, monkeypatch):
    source = numbered(900)
    if kind != "arrays":  # The filter hides the length.
        source = tf.data.Dataset.from_tensor_slices(source).filter(lambda *_: True)
    if kind == "large_stream":
        monkeypatch.setattr(streams, "SHUFFLE_BYTES", 30_000)  # About a hundred images.
    orders = []
    for global_seed in range(2):
        tf.random.set_seed(global_seed)  # Only `seed=` decides.
        batches = data.prepare(source, CONFIG, 64, training=True, seed=1)
        assert len(batches) == 15
        for _ in range(2):
            images, labels = collect(batches)
            order = images[:, 0, 0].astype(int) @ [256, 1, 0]
            assert sorted(order) == list(range(900)) and (labels == order // 300).all()
            assert np.bincount(labels[:90], minlength=3).min() > 15
            assert abs(np.corrcoef(order, np.arange(900))[0, 1]) < 0.15
            orders.append(order.tolist())
    assert orders[0] != orders[1] and orders[:2] == orders[2:]


def test_evaluation_keeps_the_order_and_the_last_batch():
    images, labels = numbered(10)
    examples = tf.data.Dataset.from_tensor_slices({"image": images, "label": labels, "id": labels})
    found = collect(data.prepare(examples, CONFIG, 4))
    assert found[0][:, 0, 0, 1].tolist() == list(range(10)) and (found[1] == labels).all()


def test_encoded_images_and_unknown_shapes_are_taken():
    image = pixels(1, (16, 24))[0]
    encoded = tf.data.Dataset.from_tensors(tf.io.encode_png(image))
    for source in (encoded, encoded.map(tf.io.decode_image), encoded.map(tf.io.decode_png)):
        close(collect(data.prepare(source, CONFIG))[0], image, 0)


def test_any_keras_model_sets_the_size():
    model = keras.Sequential(
        [keras.Input((5, 7, 1)), keras.layers.Flatten(), keras.layers.Dense(3)]
    )
    assert collect(data.prepare(numbered(3), model))[0].shape == (3, 5, 7, 1)


def test_classes_are_matched_by_name(tmp_path):
    split = data.load(colour_folder(tmp_path, 1)).train
    named = CONFIG.replace(num_classes=None, class_names=["red", "grey", "blue", "green"])
    assert collect(data.prepare(split, named))[1].tolist() == [2, 3, 0]
    other = CONFIG.replace(class_names=["red", "grey", "blue"])
    with pytest.raises(ValueError, match="classes that the model does not: 'green'"):
        data.prepare(split, other, training=True)
    with pytest.raises(ValueError, match="'green'"):
        data.prepare(split, other)


def test_labels_outside_the_head_are_refused():
    source = pixels(2), np.array([1, 3])
    with pytest.raises(ValueError, match="label 3 is outside the range of the head"):
        data.prepare(source, CONFIG)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"3.*outside the range of the head"):
        collect(data.prepare(tf.data.Dataset.from_tensor_slices(source), CONFIG))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (lambda: data.load(), {}, "one split"),
        (lambda: None, {}, "no such split"),
        (lambda: tf.data.Dataset.from_tensors(pixels()), {}, "unbatch"),
        (lambda: tf.data.Dataset.from_tensor_slices(pixels()).repeat(), {}, "no end"),
        (lambda: tf.data.Dataset.from_tensors({"x": 1}), {}, "as_supervised=True"),
        (lambda: pixels(0), {}, "empty"),
        (lambda: (pixels(2), [1]), {}, "2 images"),
        (lambda: pixels(channels=5), {}, "takes 3 channels"),
        (pixels, {"image_size": 32}, "variable_size=True"),
        (pixels, {"augment": ["flip"]}, "only with `training=True`"),
        (pixels, {"augment": ["flop"], "training": True}, "Did you mean 'flip'"),
        (pixels, {"augment": ["mixup"], "training": True}, "need labels"),
    ],
)
def test_mistakes_are_explained(source, options, message):
    with pytest.raises(ValueError, match=message):
        data.prepare(source(), CONFIG, **options)


def test_a_model_of_four_channels_gets_a_files_fourth_channel(tmp_path):
    bands = pixels(1, channels=4)
    Image.fromarray(bands[0]).save(tmp_path / "a.png")
    model = trained(tiny(channels=4))
    [batch] = data.prepare(data.load(tmp_path).train, model).as_numpy_iterator()
    assert (batch == bands).all()
    close(
        model.embed(tmp_path / "a.png")[0],
        reference.features(bands[0], arrays(model), model.config),
    )


@pytest.mark.parametrize("as_stream", [False, True])
def test_sample_weights_stay_with_their_images(as_stream):
    images = np.arange(7, dtype="uint8")[:, None, None, None] * np.ones((16, 16, 3), "uint8")
    source = (images, np.arange(7) % 3, np.arange(7) / 10)
    source = tf.data.Dataset.from_tensor_slices(source) if as_stream else source
    [(found, labels, weights)] = data.prepare(source, tiny(), 7, training=True, augment=[])
    order = found.numpy()[:, 0, 0, 0]
    assert order.tolist() != list(range(7)) and labels.numpy().tolist() == list(order % 3)
    close(weights.numpy(), order / 10)
    with pytest.raises(ValueError, match="no sample weights"):
        data.prepare(source, tiny(), training=True, augment="mixup")


def test_sample_weights_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match="one number for each of the 2 images"):
        data.prepare((pixels(), np.arange(2), np.ones(3)), tiny())


@pytest.mark.parametrize("interpolation", ["lanczos", "nearest", "bicubic", "bilinear"])
def test_each_interpolation_is_pillows(interpolation):
    image, config = pixels(1, (37, 53))[0] // 2 + 64, CONFIG.replace(interpolation=interpolation)
    expected = Image.fromarray(image).resize((24, 16), Image.Resampling[interpolation.upper()])
    close(resize(image, config), np.asarray(expected), 0)
    close(collect(data.prepare(image[None], config))[0].astype(int), np.asarray(expected), 1)


@pytest.mark.parametrize(
    ("size", "channels"), [((5, 7), 3), ((9, 53), 1), ((53, 9), 5), ((1, 24), 3), ((16, 1), 2)]
)
def test_each_side_and_each_channel_is_resized_as_pillow_would(size, channels):
    image = np.random.default_rng(0).uniform(64, 192, (*size, channels)).astype("float32")
    config = CONFIG.replace(interpolation="bicubic", channels=channels, mean=127.5, std=127.5)
    bands = [
        Image.fromarray(band).resize((24, 16), Image.BICUBIC) for band in image.transpose(2, 0, 1)
    ]
    close(collect(data.prepare(image[None], config))[0], np.stack(bands, -1), 0.01)


def test_a_subset_of_a_relabelled_stream_keeps_each_images_row():
    images = np.arange(6, dtype="uint8")[:, None, None, None] * np.ones((16, 16, 3), "uint8")
    split = pipeline.as_split(tf.data.Dataset.from_tensor_slices(images))
    subset = split.relabelled(np.arange(6.0)[:, None].repeat(3, 1)).subset([1, 4, 5])
    [(seen, rows)] = data.prepare(subset, tiny(num_classes=3)).as_numpy_iterator()
    assert seen[:, 0, 0, 0].tolist() == rows[:, 0].tolist() == [1, 4, 5]
