import warnings

import numpy as np
import pytest
from matplotlib import font_manager
from matplotlib.figure import Figure

from keras_vit import fonts, inspection, plotting
from keras_vit.images.resizing import resize
from tests.helpers import close, photo, pixels, tiny, trained


@pytest.mark.any_backend
@pytest.mark.parametrize(
    "settings",
    [{}, {"pooling": "average", "channels": 1, "image_size": (8, 20), "crop_fraction": 0.8}],
)
def test_each_plot_draws_on_the_users_axes(settings):
    model, image = trained(tiny(class_names=[r"$\oops$", "b", "c"], **settings)), photo(30, 40)
    figure = Figure()
    axes = figure.subplots(1, 7)
    drawn = [
        inspection.plot_patches(model, image, ax=axes[0]),
        inspection.plot_attention_maps(model, image, ax=axes[1]),
        inspection.plot_attention_rollout(model, image, ax=axes[2]),
        inspection.plot_class_map(model, image, 0, ax=axes[3]),
        inspection.plot_filter_components(model, ax=axes[4]),
        inspection.plot_position_similarity(model, ax=axes[5]),
        inspection.plot_attention_distance(model, image, ax=axes[6]),
    ]
    assert all(result is figure for result in drawn)
    figure.draw_without_rendering()
    close(axes[0].images[0].get_array(), resize(np.array(image), model.config).squeeze(), 0)
    rows, columns = model.config.grid
    tile = axes[5].images[0].get_array()[:rows, columns + 1 : 2 * columns + 1]
    close(tile, inspection.position_similarity(model)[0, 1])
    close(axes[6].lines[1].get_ydata(), inspection.attention_distance(model, image)[:, 1])
    assert inspection.plot_passage(model, image)._repr_png_().startswith(b"\x89PNG")


@pytest.mark.slow_to_compile
def test_the_callback_draws_chosen_stages_and_changes_nothing(tmp_path):
    results = []
    for callbacks in ([inspection.PassageCallback(photo(9, 9), tmp_path, epochs=[0, 2])], []):
        model = trained(tiny(num_layers=1))
        model.compile()
        model.fit(pixels(3), np.arange(3), epochs=3, callbacks=callbacks, shuffle=False, verbose=0)
        results.append(model.predict_on_batch(pixels()))
    close(*results, 0)
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == [
        "passage_000.png",
        "passage_002.png",
    ]


def test_the_class_map_names_the_likeliest_class_of_a_compiled_model():
    model = tiny(num_layers=1, class_names=["a", "b", "c"])
    model.get_layer("head").set_weights([np.eye(16, 3) * 1e-3, np.array([0, 0, 1])])
    model.compile(steps_per_execution=4)
    assert inspection.plot_class_map(model, photo(16, 16)).axes[0].get_title() == "c"


@pytest.mark.any_backend
def test_one_patch_that_draws_most_attention_does_not_black_out_the_rollout(monkeypatch):
    grid = np.ones((1, 16, 16))
    grid[0, 8:], grid[0, 0, 0] = 2, 80
    monkeypatch.setattr(inspection.attention, "attention_rollout", lambda *_: grid)
    figure = inspection.plot_attention_rollout(tiny(image_size=64), np.full((64, 64, 3), 255))
    drawn = figure.axes[0].images[1].get_array()
    assert drawn[64, 128] < 0.05 and drawn[192, 128] > 0.2


@pytest.mark.any_backend
def test_an_overlay_keeps_the_photo_as_it_is_and_covers_what_the_model_saw():
    image = np.array(photo(50, 90)) // 8
    [ax] = inspection.plot_attention_rollout(trained(tiny(crop_fraction=0.8)), image).axes
    under, over = ax.images
    assert np.array_equal(under.get_array(), image)
    close(over.get_extent(), [25, 65, 45, 5])
    assert [text.get_text() for text in over.colorbar.ax.get_yticklabels()] == ["least", "most"]


@pytest.mark.any_backend
def test_a_name_gets_a_font_that_has_it_or_one_warning(monkeypatch):
    monkeypatch.setattr(fonts, "_found", {})
    monkeypatch.setattr(fonts, "_absent", set())
    other = font_manager.findfont("STIXGeneral")  # It ships with matplotlib, and has the の.
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [other])
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        figure, axes = plotting.panels(3, 3, 1, 1)
        for ax, name in zip(axes, ("の", "猫", "犬"), strict=True):
            plotting.show(ax, pixels()[0], name)
        figure.draw_without_rendering()
    assert axes[0].title.get_fontfamily()[-1] == "STIXGeneral"
    [message] = (str(warning.message) for warning in told)
    assert "'猫'" in message and "fonts-noto-cjk" in message
