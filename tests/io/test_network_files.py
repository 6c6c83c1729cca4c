import gzip
import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut
from undertow.cli import main
from undertow.io import models

gum = pytest.importorskip("pyagrum")
FORMATS = ["bif", "bifxml", "net", "xdsl"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def network(name="rain", labels=("dry", "wet", "storm"), lag=1):
    """Unequal state counts and parents in no tidy order, so that a wrong axis shows."""
    rng = np.random.default_rng(0)

    def table(*shape, labels=None):
        return ut.Categorical(rng.dirichlet(np.ones(shape[-1]), shape[:-1]), labels)

    parents = [f"{name}[t-{lag}]", "site", "wind[t-1]", "wind"]
    return ut.DBN(
        {
            name: ut.Node(table(3, 2, 4, 4, 3, labels=labels), parents, table(2, 4, 3)),
            "wind": ut.Node(table(4, 4), ["wind[t-1]"], table(4)),
            "site": ut.Node(ut.Categorical([1e-300, 1], ["hill", "coast"]), static=True),
            "seen": ut.Node(table(3, 2), [name]),
        }
    )


def assert_same(a, b):
    """The same nodes, labels, arcs and numbers, whatever the order of the parents."""
    a, b = (model.unroll(4) if isinstance(model, ut.DBN) else model for model in (a, b))
    assert a.nodes.keys() == b.nodes.keys()
    for name, node in a.nodes.items():
        other = b.nodes[name]
        assert set(node.parents) == set(other.parents)
        assert node.distribution.labels == other.distribution.labels
        order = [other.parents.index(parent) for parent in node.parents]
        assert_array_equal(node.distribution.probs, other.distribution.probs.transpose(*order, -1))


def load(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return ut.load(name)


def written(suffix):
    network().save(f"whole.{suffix}")
    return Path(f"whole.{suffix}").read_text()


@pytest.mark.parametrize("suffix", [*FORMATS, "BIF.GZ", "xdsl.gz", "json.gz"])
def test_round_trip(suffix):
    model = network(lag=1 if "xdsl" in suffix else 2)
    model.save(f"model.{suffix}")
    assert_same(model, back := ut.load(f"model.{suffix}"))
    assert back.parents == model.parents or "xdsl" in suffix


@pytest.mark.parametrize("suffix", FORMATS[:3])  # it reverses the parents' axes in XDSL
def test_pyagrum_reads_what_is_written_and_writes_what_is_read(suffix):
    static = network().unroll(2)
    static.save(f"ours.{suffix}")
    theirs = gum.loadBN(f"ours.{suffix}")
    expected = static.query({"seen_1": 1})["rain_0"].probs[0]
    evidence = {"seen_1": theirs.variable("seen_1").label(1)}
    assert_allclose(gum.getPosterior(theirs, target="rain_0", evs=evidence).toarray(), expected, atol=1e-6)
    gum.saveBN(theirs, f"theirs.{suffix}")
    back = ut.load(f"theirs.{suffix}", fold=False)
    assert_allclose(back.query(evidence)["rain_0"].probs[0], expected, atol=1e-5)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("label", ["</OUTCOME>&amp;", 'a"); }', "é ½ % //", "007", "1e5", "table", " x", "a\n", "#0"])
def test_a_label_comes_back_or_is_refused_by_name(suffix, label):
    model = network(labels=[label, "0_5_mg", "a-1.5"])
    try:
        model.save(f"model.{suffix}")
    except ut.UndertowError as error:
        assert repr(label) in str(error) and suffix != "xdsl" and not list(Path().iterdir())
    else:
        assert_same(model, ut.load(f"model.{suffix}"))


def test_what_a_format_cannot_hold_is_named():
    coin = ut.Categorical([0.5, 0.5])
    refused = {
        "xdsl": [
            (network(lag=2), r"rain\[t-2\]"),
            (ut.DBN({"x": ut.Node(coin, initial=coin)}), "initial table of 'x'"),
        ],
        "net": [(network("wind speed"), "name 'wind speed'"), (network(labels=[1, "1", 2]), "label '1'")],
        "bif": [(ut.DBN({"x": ut.Node(coin), "site_1": ut.Node(coin, static=True)}), "'site_1'")],
        "bifxml": [(ut.HMM([1], [[1]], {"y": ut.Poisson([2])}), "Poisson distribution of 'y'")],
    }
    for suffix, cases in refused.items():
        for model, message in cases:
            with pytest.raises(ut.UndertowError, match=message):
                model.save(f"model.{suffix}")


def test_an_hmm_is_saved_as_its_network():
    hmm = ut.HMM([0.2, 0.8], [[0.9, 0.1], [0.3, 0.7]], {"y": ut.Categorical([[0.5, 0.5], [0.1, 0.9]])})
    hmm.save("hmm.xdsl")
    data = {"y": [0, 1, 1, 0]}
    assert ut.load("hmm.xdsl").log_likelihood(data) == pytest.approx(hmm.log_likelihood(data))


def test_water_has_pyagrums_marginals(shared):
    water, original = ut.load(shared / "networks/water.bif"), gum.loadBN(str(shared / "networks/water.bif"))
    assert len(water.nodes) == 8 and sum(map(len, water.parents.values())) == 22
    ours = water.smooth({"CKNI": [None, "20_MG_L", None, None], "C_NI": [3, None, None, 5]})
    theirs = gum.LazyPropagation(original)
    theirs.setEvidence({"CKNI_12_15": "20_MG_L", "C_NI_12_00": "3", "C_NI_12_45": "5"})
    for node, (row, clock) in itertools.product(water.nodes, enumerate(["00", "15", "30", "45"])):
        assert_allclose(ours[node].probs[row], theirs.posterior(f"{node}_12_{clock}").toarray(), atol=1e-6)


def test_the_xml_copy_of_water_lists_its_parents_in_the_wrong_order(shared):
    """Its numbers are those of water.bif, but each slice shuffles the <GIVEN> lines, so it is another network."""
    path = shared / "networks/water.bifxml"
    with pytest.raises(ut.UndertowError, match="'CBODD_12_15' and 'CBODD_12_45' have different"):
        ut.load(path)
    static, theirs = ut.load(path, fold=False), gum.loadBN(str(path))
    expected = gum.getPosterior(theirs, target="CKND_12_30").toarray()
    assert_allclose(static.query(nodes="CKND_12_30")["CKND_12_30"].probs[0], expected, atol=1e-6)

    def in_order(given):
        return "".join(sorted(given[0].split(), key=lambda line: [*static.nodes].index(line[7:-8])))

    mended = load("water.bifxml", re.sub(r"(<GIVEN>\w+</GIVEN>\s*)+", in_order, path.read_text()))
    for name, node in ut.load(shared / "networks/water.bif").nodes.items():
        assert mended.nodes[name].parents == node.parents
        assert_allclose(mended.nodes[name].distribution.probs, node.distribution.probs, atol=2e-6)


def test_real_files_that_cannot_be_folded_say_why(shared):
    with pytest.raises(ut.UndertowError, match=r"'\w+' has \d+ states, but '\w+' has \d+.*fold=False"):
        ut.load(shared / "networks/mildew.bif.gz")
    with pytest.raises(ut.UndertowError, match="more than one table for 'lasubt_1', 'odourt_1'"):
        ut.load(shared / "networks/agrum_incalin_dBN.bif")


@pytest.mark.parametrize(("name", "nodes", "temporal"), [("two_ships", 44, 2), ("from_code", 53, 3)])
def test_genie_files_keep_their_temporal_arcs(shared, name, nodes, temporal):
    path = shared / f"networks/ntnu_{name}.xdsl"
    dbn = ut.load(path)
    assert len(dbn.nodes) == nodes and dbn.nodes["intention_safe_distance"].static
    assert sum("[t-1]" in parent for parents in dbn.parents.values() for parent in parents) == temporal
    # A ship that has turned stays so, whatever its course: any other order of the axes breaks this.
    turned = dbn.nodes["has_turned_portwards"]
    assert turned.parents == ("change_in_course", "has_turned_portwards[t-1]")
    true = turned.distribution.labels.index("true")
    assert (turned.distribution.probs[:, true, true] == 1).all()
    # The ship with the higher priority stands on, in every situation.
    role = dbn.nodes["role_towards_ship0"].distribution
    higher = dbn.nodes["priority_intention_to_ship0"].distribution.labels.index("higher")
    assert (role.probs[:, higher, role.labels.index("SO")] == 1).all()
    assert dbn.cost().interface_states > 1e6
    assert dbn.cost([name for name, node in dbn.nodes.items() if node.static]).interface_states == 2**temporal
    dbn.save("copy.xdsl")
    assert_same(dbn, ut.load("copy.xdsl"))


XDSL = """<smile><nodes>
<cpt id="a" dynamic="plate"><state id="no"/><state id="yes"/><probabilities>.3 .7</probabilities></cpt>
<deterministic id="b" dynamic="plate"><state id="on"/><state id="off"/><parents>a</parents>
<resultingstates>off on</resultingstates></deterministic></nodes><dynamic numslices="3">
<cpt id="a" order="1"><parents>b</parents><probabilities>.9 .1 .2 .8</probabilities></cpt></dynamic></smile>"""


def test_deterministic_nodes():
    dbn = load("model.xdsl", XDSL)
    assert dbn.parents == {"a": ("b[t-1]",), "b": ("a",)}
    assert dbn.nodes["b"].distribution.probs.tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('order="1"', 'order="2"', "'a' has temporal arcs of order 2"),
        ("deterministic", "noisyadder", "'b' is a <noisyadder>"),
        ('"b" dynamic="plate"', '"b" dynamic="terminal"', "'b' is attached to one end"),
        ('"a" dynamic="plate"', '"a"', "'a' has temporal arcs, but"),
        ("<parents>b", "<parents>c", "'a'.*parent 'c'"),
        (".2 .8", ".2 .7", "'a'.*for b=off sum to 0.9"),
        (".2 .8", ".2", "'a'.*3 numbers.*need 4"),
        (".2 .8", "nan 1", "'a'.*sum to nan"),
        ("off on<", "off up<", "'b': It results in 'up'"),
        ('id="yes"', 'id="no"', "more than one state of 'a'"),
        ("<nodes>", "<nodes>" + "<a>" * 200, "nested 100 deep"),
    ],
)
def test_xdsl_faults_are_named(old, new, message):
    with pytest.raises(ut.UndertowError, match=message):
        load("model.xdsl", XDSL.replace(old, new))


@pytest.mark.parametrize("suffix", ["xdsl", "bifxml"])
def test_a_dtd_is_skipped_and_entities_are_refused(suffix):
    Path("private.txt").write_text("private")
    body = written(suffix).partition("\n")[2]
    assert_same(network(), load(f"a.{suffix}", f"<!DOCTYPE BIF [\n<!ELEMENT BIF (NETWORK)*>]>{body}"))
    for entity in ('"dry"', 'SYSTEM "private.txt"', '"]>"'):
        for encoding in ("utf-8", "utf-16"):
            content = f"<!DOCTYPE x [<!ENTITY e {entity}>]>{body.replace('dry', '&e;')}".encode(encoding)
            with pytest.raises(ut.UndertowError, match=r"DOCTYPE|not valid XML"):
                load(f"a.{suffix}", content)


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_damaged_file_gives_a_model_or_an_error(suffix):
    rng, pieces, refused = np.random.default_rng(0), re.findall(r"\w+|\W", written(suffix)), 0
    for _ in range(300):
        damaged, (at, source) = pieces.copy(), rng.integers(len(pieces), size=2)
        damaged[at : at + rng.integers(4)] = pieces[source : source + rng.integers(3)]
        try:
            load(f"a.{suffix}", "".join(damaged))
        except ut.UndertowError:
            refused += 1
    assert refused > 100


BIF = """network n {}  // it's 5" long
variable a { type discrete [2] {x, y}; }
variable b { type discrete [2] {p, q}; }
probability (a) { table .25, 7.5E-1; }
probability (b | a) { (x) 0.3333, 0.6666; (y) 1., 0; }
"""


def test_a_network_without_slices_is_static_and_rounding_is_removed():
    static = load("a.bif", BIF.encode("utf-16"))
    assert_allclose(static.query()["b"].probs[0], [0.25 / 3 + 0.75, 0.5 / 3])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bif", BIF[:-9], "BIF: line 5"),
        ("a.bif", BIF.replace("(y) 1., 0;", ""), "'b'.*for a=y sum to 0"),
        ("a.bif", BIF.replace("7.5E-1", "-0.75"), "'a'.*sum to -0.5"),
        ("a.net", 'net {} node a {states = ("x" "y");} potential (a) {data = (1);}', "1 numbers.*need 2"),
        ("a.net", 'net {} node a {states = ("x");} potential (a) {data = ' + "(" * 10**6, "NET: line 1"),
        ("a.bif.gz", gzip.compress(BIF.encode())[:-20], "decompressed"),
        ("a.bif.gz", BIF, "Not a gzipped"),
    ],
    ids=range(7),
)
def test_damaged_text_is_refused(name, content, message):
    with pytest.raises(ut.UndertowError, match=message):
        load(name, content)


def test_a_vast_table_in_a_small_file_is_refused():
    names = [f"n{i}" for i in range(13)]
    states = "".join(f"variable {name} {{ type discrete [10] {{0,1,2,3,4,5,6,7,8,9}}; }}\n" for name in names)
    with pytest.raises(ut.UndertowError):
        load("a.bif", f"network n {{}} {states} probability (n0 | {', '.join(names[1:])}) {{ default 1; }}")


def test_size_is_limited_after_decompression(monkeypatch):
    monkeypatch.setattr(models, "MAX_NETWORK_BYTES", 1000)
    with pytest.raises(ut.TooLarge):
        load("a.xdsl.gz", gzip.compress(b" " * 10**6))
    with pytest.raises(ut.TooLarge):
        network().save("a.bif")


def test_convert(capsys):
    network().save("a.json")
    assert main(["convert", "a.json", "b.xdsl.gz"]) == main(["convert", "b.xdsl.gz", "c.xml", "--steps", "5"]) == 0
    assert main(["convert", "c.xml", "d.json", "--unfolded"]) == 0
    assert_same(ut.load("d.json"), network().unroll(5))
    for target in ("a.json", "a.csv", "a.gz", "-"):
        assert main(["convert", "a.json", target]) != 0
    assert "overwritten" in capsys.readouterr().err


def test_info(capsys):
    network(labels=["\x1b[2J", "b", "c"]).save("dbn.json")
    ut.HMM([0.25, 0.75], [[1, 0], [0, 1]], {"y": ut.Poisson([2, 9])}).save("hmm.json")
    assert main(["info", "dbn.json", "--observed", "wind"]) == main(["info", "hmm.json"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    for part in (
        "arcs: 6, across slices: 3",
        "site (static)",
        "between rows 6",
        r"\x1b[2J",
        "y: Poisson state mean stay rate 0 forever 2 1 forever 9",
    ):
        assert part in shown
    assert main(["info", "hmm.json", "--observed", "y"]) == 1
