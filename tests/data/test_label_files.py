import csv
import io
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_vit import data
from keras_vit.data import Split
from tests.files import described, put

pytestmark = [pytest.mark.any_backend, pytest.mark.filterwarnings("error::UserWarning")]

EXPECTED = {
    "photos/007.jpg": ("train", "NA"),
    "photos/7.png": ("train", "007"),
    "photos/a, b; (1).jpg": ("train", 'tench, "Tinca"'),
    "photos/more/café.jpg": ("validation", "crème brûlée"),
    "photos/v1.2.jpeg": ("test", "NA"),
}


def load(root, text, name="labels.csv", **options):
    put(root, name, content=text.encode() if isinstance(text, str) else text)
    return data.load(root / name, validation_fraction=0, **options)


def labels(root, text, **options):
    return [found[1:] for found in described(load(root, text, **options), root).values()]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return put(tmp_path_factory.mktemp("labelled"), *EXPECTED)


@pytest.fixture
def three(tmp_path):
    return put(tmp_path, "1.jpg", "2.jpg", "3.jpg")


@settings(max_examples=150)
@given(st.data())
def test_no_way_of_saving_changes_the_result(photos, draws):
    def pick(*options):
        return draws.draw(st.sampled_from(options))

    encoding = pick("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")
    form = "NFC" if encoding == "cp1252" else pick("NFC", "NFD")
    header = [
        pick("file", "Filename", "IMAGE", "path", "id", "File Name", "image_id"),
        pick("label", "Class", "CATEGORY"),
        pick("split", "Split"),
        pick("notes", ""),
    ]
    rows = []
    for path, (split, label) in draws.draw(st.permutations(list(EXPECTED.items()))):
        name = pick(path, f"./{path}", path.rpartition("/")[2], f"C:/Users/me/{path}")
        name = pick(name, name.rpartition(".")[0]).replace("/", pick("/", "\\"))
        rows.append([name, label, pick(split, split.upper()), pick("", "two\nlines", "a;b\tc")])
    order, pad = draws.draw(st.permutations(range(4))), pick("", " ", "\xa0")
    table = [[pad + row[index] + pad for index in order] for row in [header, *rows]]
    table.insert(pick(0, 1, 3, 6), pick([], [""] * 4))
    title = pick([], [["Labels, by image; v2"]], [["Image", "", ""], []], [["id", "5"]])
    style = {"delimiter": pick(",", ";", "\t"), "lineterminator": pick("\n", "\r\n", "\r\n")}
    quoting = pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    csv.writer(text := io.StringIO(), quoting=quoting, **style).writerows(title + table)
    dataset = load(photos, unicodedata.normalize(form, text.getvalue()).encode(encoding))
    assert list(described(dataset, photos).items()) == list(EXPECTED.items())
    assert dataset.class_names == ["007", "NA", "crème brûlée", 'tench, "Tinca"']


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nfile;label\n1;a\n2;b\n3;a",
        "file,label\r1,a\r2,b\r3,a",
        ",id,label\n0,001,a\n1,2.0,b\n2,3.JPG,a",
        'id , label\n="1", "a" \n2,b,,\nid,label\n3,a\n3.jpg,a',
        "id,filename,label,set\n3,1.jpg,a,x\n2,2.jpg,b,x\n1,3.jpg,a,y",
        "id,a,b\n1,1,0\n2,0.0,1.0\n3,TRUE,FALSE",
        'id,a,b,notes\n1,1E+00,0,\n2,"0,00","1,00",\n3,1,,\nTotal,2,1,',
    ],
)
def test_other_habits(three, text):
    assert labels(three, text) == [("a",), ("b",), ("a",)]


def test_what_editors_do_to_names_and_numbers(tmp_path):
    put(tmp_path, "\u200eO'Neil - 1.jpg", "2.jpg")
    assert labels(tmp_path, "id,label\nO’Neil – 1,1.0\n2,10.0") == [("10",), ("1",)]
    assert load(tmp_path, "id,a,b,age\n2,1,0,50\nO'Neil - 1,0,1,9").class_names == ["a", "b"]


def test_columns_and_the_images_folder_can_be_named(tmp_path):
    put(tmp_path / "scans", "1.png", "2.png")
    put(tmp_path / "scans", "1.xml", content=b"<boxes/>")
    text = "Foto,label,Art,Teil\n1,x,10,train\n2,y,9,test"
    columns = {"file_column": "foto", "label_column": "Art", "split_column": "Teil"}
    dataset = load(tmp_path, text, "tables/a.txt", images=tmp_path / "scans", **columns)
    assert dataset.class_names == ["9", "10"]
    assert described(dataset, tmp_path / "scans") == {
        "1.png": ("train", "10"),
        "2.png": ("test", "9"),
    }
    text = f"path,label,split\n../scans/1.png,a,0\n{tmp_path}/scans/2.png,b,1"
    assert load(tmp_path, text, "tables/a.txt", split_column="").train.labels.tolist() == [0, 1]


def test_equal_names_are_told_apart_by_split_or_label_and_never_guessed(tmp_path):
    put(tmp_path, "train/cat/1.jpg", "train/dog/1.jpg", "Testing/1.jpg")
    text = "id,label,split\n1,dog,test\n1,dog,train\n1,cat,train"
    expected = {
        "train/cat/1.jpg": ("train", "cat"),
        "train/dog/1.jpg": ("train", "dog"),
        "Testing/1.jpg": ("test", "dog"),
    }
    assert described(load(tmp_path, text), tmp_path) == expected
    with pytest.raises(ValueError, match="(?s)fit several images.*row 2"):
        load(tmp_path, "id,label\n1,bird")
    with pytest.raises(ValueError, match="(?s)are not in.*row 2: 'bird/1.jpg'"):
        load(tmp_path, "id,label\nbird/1.jpg,bird", images=tmp_path / "train")


def test_a_folder_is_read_by_the_label_files_in_it(tmp_path):
    put(tmp_path / "images", "1.jpg", "2.jpg", "3.jpg")
    put(tmp_path, "train.csv", content=b"id,label\n1,a\n2,b")
    put(tmp_path, "test.csv", content=b"id,label\n3,b")
    found = described(data.load(tmp_path), tmp_path / "images")
    assert found == {"1.jpg": ("train", "a"), "2.jpg": ("train", "b"), "3.jpg": ("test", "b")}
    put(tmp_path, "old.csv", content=b"id,label\n3,a")
    with pytest.raises(ValueError, match="several label files"):
        data.load(tmp_path)


def test_the_order_of_rows_does_not_change_what_is_held_out(tmp_path):
    put(tmp_path, *(f"{n}.png" for n in range(20)))
    rows, found = [f"{n},{n % 2}" for n in range(20)], set()
    for order in (rows, rows[::-1]):
        put(tmp_path, "labels.csv", content="\n".join(["id,label", *order]).encode())
        found.add(Split.fingerprint(data.load(tmp_path / "labels.csv").validation))
    assert len(found) == 1 and found.pop().startswith("2 images")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("id,label\n1,a\n2,b|a\n3,b", {}),
        ("id,label\n1,a\n2,b; a\n3,b", {}),
        ('id,label\n1,a\n2,"a, b"\n3,b', {}),
        ("id,tags\n1,a\n2,a b\n3,b", {}),
        ("id,label\n1,a\n2,a b\n3,b", {"label_separator": " "}),
        ("id,label\n1,['a']\n2,\"['a', 'b']\"\n3,['b']", {}),
        ("id,label\n2,b\n1,a\n2,a\n3,b", {"label_separator": "|"}),
        ("id,b,a\n1,0,1\n2,1,1\n3,1,", {}),
        ("id,a,age,b\n1,1,50,0\n2,1,60,1\n3,0,70,1", {"label_column": ["a", "b"]}),
    ],
)
def test_several_labels(three, text, options):
    dataset = load(three, text, **options)
    assert dataset.multi_label and dataset.class_names == ["a", "b"]
    assert dataset.train.labels.tolist() == [[1, 0], [1, 1], [0, 1]]
    assert dataset.train.labels.dtype == "float32"


def test_a_label_may_have_spaces_and_an_image_may_have_none(three):
    text = "id,labels\n1,hot dog\n2,dog\n3,hot pot"
    assert labels(three, text) == [("hot dog",), ("dog",), ("hot pot",)]
    assert labels(three, "id,label\n1,a\n2,b\n3,a|b", label_separator="")[2] == ("a|b",)
    assert labels(three, "id,labels\n1,a b|c\n2,\n3,c") == [("a b", "c"), (), ("c",)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Pets\n\nid,label\n1,a\n8,b\n\n9,a", "are not in.*row 5: '8'.*row 7: '9'"),
        ("id,label\n1,a\n2,b\n1.jpg,b", "conflict.*row 2 says 'a'.*row 4 says 'b'"),
        ("id,label,split\n1,a,train\n1,a,test", r"row 2 says 'a' \(train\).*row 3 says 'a' \(test"),
        ("id,label\n1,a\n2,\n3,b", "without a label.*row 3"),
        ("id,label\n1,a\n,b", "row 3 names no file"),
        ("id,label,split\n1,a,trian", "row 2: 'trian' is not train"),
        ("id,label\n1,a\n2,a,b", "Row 3 .* more cells"),
        ('id,label\n1,"a\n2,b\n3,b', "row 2 runs over several lines"),
        ("id,label\n1,a\n2,b\n3,a b", "Row 4 .*'a b', which may be one label or several"),
        ("id,label,class\n1,0,a", "several label columns: 'label', 'class'"),
        ("id,label,label\n1,a,b", "Rename one"),
        ("id,breed\n1,pug", "no label column.*'id', 'breed'.*--label-column"),
        ("1.jpg,a\n2.jpg,b", "no file column.*'1.jpg', 'a'.*Give it a header"),
        ("id,label\n", "no rows"),
        ("id,a,b\n1,1,0\n2,#N/A,1\n3,0,1", "row 3: 'a' is '#N/A', not 0 or 1"),
        ("id,tags\n1,a|b\n2,B\n3,a", "differ only in case.*'B', 'b'"),
        ("id,label\n1,m/1.png\n2,m/2.png", "name images.*segmentation"),
        ("id,mask\n1,m/1.png\n2,m/2.png", "no label column.*segmentation"),
        ("id,label\n1,0\n2,NaN\n3,1", "stand for a blank: 'NaN'"),
        ("id,label\n1,a\n2,#REF!\n3,b", "stand for a blank: '#REF!'"),
        ("id,label,is_test\n1,a,0\n2,a,x\n3,b,1", "not 0 or 1.*:\n  row 3: 'x'$"),
        ("\n", "is empty"),
        (b"id,label\n1,a\n2,\x81", "not text in one of.*line 3"),
        (b"\xd0\xcf\x11\xe0", "Save its sheet as CSV"),
        (bytes(100), "not text"),
    ],
)
def test_mistakes_name_their_cause_and_their_rows(three, text, message):
    with pytest.raises(ValueError, match=f"(?s){message}"):
        load(three, text)


def test_what_is_left_out_or_odd_is_reported(three):
    put(three, "4.jpg")
    put(three, "5.jpg", content=b"")
    text = "id,label,split\n1,a,train\n2,b,train\n3,,test\n5,a,train"
    with pytest.warns(UserWarning) as caught:
        dataset = load(three, text, skip_corrupt=True)
    assert (len(dataset.train), dataset.test) == (2, None)
    assert dataset.skipped == {str(three / "5.jpg"): "it is empty"}
    assert "images with no row (4.jpg)" in str(dataset)
    assert "test images without labels (3.jpg)" in str(dataset)
    assert len(caught) == 1 and "5.jpg" in str(caught[0].message)
    assert {warning.filename for warning in caught} == {__file__}


def test_options_need_a_label_file_and_its_size_is_limited(three, monkeypatch):
    for source in (three, "sample"):
        with pytest.raises(ValueError, match="options of a label file"):
            data.load(source, label_column="breed")
    with pytest.raises(TypeError, match="`label_column` must be text"):
        data.load(three, label_column=1)
    with pytest.raises(ValueError, match="is one image"):
        data.load(three / "1.jpg")
    monkeypatch.setenv("KERAS_VIT_MAX_LABEL_BYTES", "10")
    with pytest.raises(ValueError, match="limit of 10 bytes.*KERAS_VIT_MAX_LABEL_BYTES"):
        load(three, "id,label\n1,a")


@pytest.mark.parametrize("twin", ["Cat", "cat.", "ｃａｔ"])
def test_labels_that_may_be_one_are_refused_with_the_way_out(three, twin):
    text = f"file,label\n1.jpg,cat\n2.jpg,{twin}\n3.jpg,cat"
    with pytest.raises(ValueError, match='differ only in case.*label_separator=""'):
        load(three, text)
    assert labels(three, text, label_separator="") == [("cat",), (twin,), ("cat",)]


def test_a_group_is_the_same_in_any_case(three):
    rows = "file,label,owner\n1.jpg,a,P1\n2.jpg,b,p1\n3.jpg,a,p2"
    folds = load(three, rows, group_column="owner").folds(2)
    assert sorted(len(fold.validation) for fold in folds) == [1, 2]
