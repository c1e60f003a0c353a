import functools

import numpy as np
import pytest
from scipy.spatial import distance

from keras_vit import BiT, inspection
from tests import reference
from tests.helpers import arrays, close, numpy, pixels, tiny, trained

SIZE = (8, 12)
VARIANTS = {
    "plain": {},
    "average": {"pooling": "average", "positions": "2d", "position_placement": "each_block"},
    "relative_locality": {"positions": "relative", "mlp": "locality", "layer_scale": 0.1},
}


@pytest.mark.parametrize("settings", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.slow_to_compile
def test_measures_match_numpy_and_leave_the_model_alone(settings):
    model, images = trained(tiny(image_size=SIZE, dropout=0.5, **settings)), pixels(2, SIZE)
    weights, has_token = arrays(model), model.config.class_token
    logits, maps = model.predict_on_batch(images), []
    states = [reference.block_outputs(image, weights, model.config, maps) for image in images]
    maps = np.reshape(maps, (2, 2, 2, *maps[0].shape))
    close(inspection.attention_maps(model, images), maps)

    rollouts = []
    for layers in maps:
        mixed = [(layer.mean(axis=0) + np.eye(layer.shape[-1])) / 2 for layer in layers]
        whole = functools.reduce(np.matmul, mixed[::-1])
        rollouts.append((whole[0, 1:] if has_token else whole.mean(axis=0)).reshape(2, 3))
    close(inspection.attention_rollout(model, images), rollouts)

    centres = [(4 * row, 4 * column) for row in range(2) for column in range(3)]
    reach = (maps[..., -6:, -6:] * distance.cdist(centres, centres)).sum(axis=-1)
    close(inspection.attention_distance(model, images), reach.mean(axis=(0, 3)))

    found = inspection.passage(model, images[0])
    close(found.blocks, states[0], 1e-4)
    close(found.patches[1, 2], images[0, 4:, 8:], 0)
    inspection.class_map(model, images[0])
    close(model.predict_on_batch(images), logits, 0)


@pytest.mark.slow_to_compile
def test_the_class_map_matches_finite_differences():
    model = trained(tiny(image_size=SIZE, class_names=["tabby, cat", "dog", "eel"]))
    image, weights = pixels(1, SIZE)[0], arrays(model)

    def logit(nudges):
        features = reference.features(image, weights, model.config, nudges)
        logits = reference.dense(features, weights, "head")
        return logits[0] - logits.mean()

    def slope(*place):
        step = np.zeros((4, 7, 7))
        step[place] = 1e-5
        prefetched, behind = (logit(sign * step) for sign in (1, -1))
        return (prefetched - behind) / 2e-5

    slopes = np.reshape([slope(*place) for place in np.ndindex(4, 7, 7)], (2, 2, 7, 7))
    first, second = np.maximum(inspection.attention_maps(model, image)[0] * slopes, 0).mean(axis=1)
    expected = ((np.eye(7) + second) @ (np.eye(7) + first))[0, 1:]
    expected = (expected * np.maximum(slopes[1, :, 0, 1:], 0).mean(axis=0)).reshape(1, 2, 3)
    close(
        inspection.class_map(model, image, "cat") / expected.max(), expected / expected.max(), 1e-3
    )


@pytest.mark.any_backend
def test_a_hybrids_distances_are_in_pixels():
    model = tiny(stem={"depths": (), "width": 32}, patch_size=2, image_size=(8, 16))
    for weight in model.get_layer("block_0").attention.query.weights:
        weight.assign(np.zeros(weight.shape))  # Each of three tokens gets a third.
    close(inspection.attention_distance(model, pixels(1))[0], [8 / 3] * 2)


@pytest.mark.any_backend
class TestWeights:
    def test_filter_components_are_the_covariances_eigenvectors(self):
        model = trained(tiny())
        filters = numpy(model.get_layer("embedding").projection.kernel)
        expected = np.linalg.eigh(np.cov(filters))[1][:, ::-1][:, :5]
        found = inspection.filter_components(model, 5)
        close(np.abs(found.reshape(5, 48) @ expected), np.eye(5), 1e-4)

    def test_position_similarity_is_the_cosine(self):
        model = trained(tiny(image_size=SIZE))
        table = arrays(model)["embedding/positions/table"][1:]
        expected = 1 - distance.cdist(table, table, "cosine")
        close(inspection.position_similarity(model), expected.reshape(2, 3, 2, 3))

    @pytest.mark.parametrize(
        ("call", "message"),
        [
            (lambda: inspection.attention_maps(BiT(depths=[]), pixels()), "a BiT does not have"),
            (lambda: inspection.position_similarity(tiny(positions="none")), "no position"),
            (lambda: inspection.class_map(tiny(num_classes=0), pixels()), "needs a class.* head"),
            (lambda: inspection.class_map(trained(tiny()), pixels(), 3), "from 0 to 2"),
            (lambda: inspection.class_map(trained(tiny()), pixels(), "cat"), "no class 'cat'"),
            (lambda: inspection.passage(tiny(), pixels()), "one image, but received 2"),
            (lambda: inspection.attention_rollout(tiny(), []), "no images"),
        ],
    )
    def test_what_does_not_apply_says_why(self, call, message):
        with pytest.raises(ValueError, match=message):
            call()
