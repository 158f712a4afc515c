"""AnnData as scanpy's users have it, Cell Ranger's and loom files, and results written back."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app
from scalable_fa.data.output import to_anndata
from scalable_fa.data.table import match_table, open_table

anndata = pytest.importorskip("anndata")
h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.filterwarnings("ignore:.*(names are not unique|zarr|Zarr|onsolidated|Transforming to str)")

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(np.exp(RNG.normal(size=(60, 2)) @ RNG.normal(size=(2, 20)) / 2 - 0.5)).astype(float)
GENES = [f"g{number}" for number in range(20)]
VARIABLE = np.arange(20) % 2 == 0
WEIGHTS = np.arange(60) % 2 + 1
BATCH = np.array(list("abc") * 20)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with anndata.settings.override(allow_write_nullable_strings=True):
        yield


def cells(kind=scipy.sparse.csr_matrix):
    obs = {"n": WEIGHTS, "batch": pd.Categorical(BATCH), "kept": pd.array(WEIGHTS > 1, "boolean"), "time": WEIGHTS}
    var = {"highly_variable": VARIABLE, "n": np.arange(20), "mean": COUNTS.mean(0), "id": GENES[::-1]}
    frames = pd.DataFrame(obs, [f"c{number}" for number in range(60)]), pd.DataFrame(var, GENES)
    return anndata.AnnData(kind(COUNTS), *frames, layers={"twice": kind(2 * COUNTS)}, obsm={"X_e": COUNTS[:, :5]})


def given(data, form):
    if form == "zarr":
        data.write_zarr("a.zarr")
        return "a.zarr"
    if form == "memory":
        return data
    data.write_h5ad("a.h5ad")
    return anndata.read_h5ad("a.h5ad", backed="r") if form == "backed" else "a.h5ad"


def check(model, X, **options):
    assert_allclose(model.explained_variance_, sfa.PCA(2).fit(X, **options).explained_variance_)


FORMS = [
    "memory",
    pytest.param("h5ad", marks=slow),
    pytest.param("backed", marks=slow),
    pytest.param("zarr", marks=slow),
]
KINDS = [scipy.sparse.csr_matrix, *(pytest.param(kind, marks=slow) for kind in (scipy.sparse.csc_matrix, np.asarray))]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", FORMS)
def test_annotations_weigh_select_and_fold(form, kind):
    data = given(cells(kind), form)
    model = sfa.PCA(2, feature_weights="highly_variable").fit(data, sample_weight="n")
    check(model, COUNTS[:, VARIABLE], sample_weight=WEIGHTS)
    assert set(model.patterns().coords) <= {"component", "var", "feature"}
    assert set(getattr(model.reconstruct(data), "coords", ())) <= {"obs", "var"}
    part = sfa.open_data(data, sel={"batch": ["a", "c"], "highly_variable": True})
    check(
        sfa.PCA(2).fit(part, sample_weight="n"), COUNTS[BATCH != "b"][:, VARIABLE], sample_weight=WEIGHTS[BATCH != "b"]
    )
    assert (open_table(part).matrix.fill is None) == (kind is np.asarray)
    found, wanted = (
        sfa.select(sfa.PPCA(), *pair[:1], "cv", folds=pair[1], n_components=[2]).table
        for pair in [(data, "batch"), (COUNTS, BATCH)]
    )
    pd.testing.assert_frame_equal(found, wanted)
    with pytest.raises(ValueError, match="'highly_variable'"):
        sfa.PCA(2, feature_weights="hvg").fit(data)
    with pytest.raises(ValueError, match="obs has: 'n', 'batch'"):
        sfa.PCA(2).fit(data, sample_weight="size")


def test_flags_name_annotations_and_a_saved_model_keeps_its_mask():
    path = given(cells(), "h5ad")
    flags = "--model pca -k 2 -o m.zarr --feature-weights highly_variable --sample-weight n --sel batch=a,b"
    result = CliRunner().invoke(app, ["fit", path, *flags.split()])
    assert result.exit_code == 0, result.output
    model = sfa.load("m.zarr")
    check(model, COUNTS[BATCH != "c"][:, VARIABLE], sample_weight=WEIGHTS[BATCH != "c"])
    assert_array_equal(model._treatment(model.layout_).weights, VARIABLE)


@pytest.mark.parametrize("form", ["h5ad", pytest.param("zarr", marks=slow)])
def test_a_path_inside_a_file_is_remembered(form):
    data = cells()
    data.raw = data.copy()
    data = data[:, :8].copy()
    path = given(data, form)
    inner = {"X": COUNTS[:, :8], "layers/twice": 2 * COUNTS[:, :8], "obsm/X_e": COUNTS[:, :5], "raw/X": COUNTS}
    for name, X in inner.items():
        matrix = sfa.open_data(f"{path}/{name}")
        assert_allclose(np.asarray(matrix), X)
        for model in (sfa.PCA(2).fit(f"{path}/{name}"), sfa.PCA(2).fit(matrix)):
            for new in (path, data, sfa.open_data(data, name), matrix):
                assert_allclose(model.transform(new), sfa.PCA(2).fit_transform(X), atol=1e-9)
    assert_allclose(sfa.PCA(2).fit(data.raw).transform(data), sfa.PCA(2).fit_transform(COUNTS), atol=1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_batches_join_by_gene_whatever_their_barcodes(kind):
    batches = [cells()[:30].copy(), cells(kind)[30:, ::-1].copy()]
    batches[1].obs_names = batches[0].obs_names
    for number, batch in enumerate(batches):
        batch.write_h5ad(f"{number}.h5ad")
    for data in (batches, "*.h5ad"):
        model = sfa.PCA(2, feature_weights="highly_variable").fit(data, sample_weight="n")
        check(model, COUNTS[:, VARIABLE], sample_weight=WEIGHTS)
        matrix = pickle.loads(pickle.dumps(open_table(data).matrix))
        assert (matrix.fill is None) == (kind is np.asarray)
    assert np.isnan(np.asarray(sfa.open_data([batches[0], batches[1][:, 1:]]))[30:, -1]).all()
    with pytest.raises(sfa.DoubtError, match="item 1 of the list lacks 10: 'g10'"):
        sfa.PCA(2).fit([batches[0], batches[1][:, 10:]])
    check(sfa.PCA(2).fit([kind(COUNTS[:20]), kind(COUNTS[20:])]), COUNTS)


def test_a_view_of_a_backed_file_is_streamed():
    rows = np.random.default_rng(1).permutation(60)[:40]
    view = given(cells(), "backed")[rows, VARIABLE]
    assert not open_table(view).matrix.in_memory
    assert_allclose(sfa.PCA(2).fit_transform(view), sfa.PCA(2).fit_transform(COUNTS[rows][:, VARIABLE]), atol=1e-9)


def test_a_query_with_other_genes_stays_sparse():
    model = sfa.PCA(2).fit(frame := pd.DataFrame(COUNTS, columns=GENES).iloc[:, :12])
    path = given(cells()[:, :0:-1].copy(), "h5ad")
    assert match_table(path, model.layout_, "PCA").matrix.fill is not None
    with pytest.warns(UserWarning, match="lacks 1: 'g0'"):
        scores = model.transform(path)
    assert_allclose(scores, model.transform(frame.assign(g0=np.nan)), atol=1e-9)


@slow
def test_a_model_reads_a_gene_that_only_later_files_have():
    model = sfa.PPCA(2).fit(cells())
    cells()[:30, 1:].copy().write_h5ad("0.h5ad")
    cells()[30:].copy().write_h5ad("1.h5ad")
    gappy = COUNTS.copy()
    gappy[:30, 0] = np.nan
    assert_allclose(model.transform("*.h5ad"), model.transform(gappy), atol=1e-9)


@slow
@pytest.mark.filterwarnings("ignore")
def test_updates_and_batches_take_other_genes():
    batches = [cells()[:20], cells()[20:40, ::-1], cells()[40:, VARIABLE]]
    batched = sfa.PCA(2, feature_weights="highly_variable")
    for number, batch in enumerate(batches):
        batch.copy().write_h5ad(f"{number}.h5ad")
        record = sfa.update(sfa.PCA(2, feature_weights="highly_variable"), "*.h5ad", "state")
        batched.partial_fit(batch)
    assert record.rows == 60
    check(batched, COUNTS[:, VARIABLE])
    assert sfa.PPCA(2, dynamics=1).fit(batches[2]).forecast(cells(), 2).shape == (2, 10)
    assert len(sfa.FactorAnalysis(1).fit(batches[2]).fit_indices(cells()[40:]))


def write_counts(group, names):
    matrix = scipy.sparse.csc_matrix(COUNTS.T.astype("i4"))
    arrays = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr, "shape": matrix.shape}
    for name, values in arrays.items():
        group[name] = values
    for name, values in {"barcodes": [f"AC{number}-1" for number in range(60)], **names}.items():
        group[name] = np.array(values, "S")


def test_cell_ranger_files():
    symbols = ["TBCE", "TBCE", *GENES[2:]]
    with h5py.File("v3.h5", "w") as file:
        types = ["Gene Expression"] * 15 + ["Antibody Capture"] * 5
        features = {"features/name": symbols, "features/id": GENES, "features/feature_type": types}
        write_counts(file.create_group("matrix"), features)
    with h5py.File("v2.h5", "w") as file:
        write_counts(file.create_group("hg19"), {"gene_names": symbols, "genes": GENES})
    model = sfa.PCA(2).fit("v3.h5")
    check(model, COUNTS[:, :15])
    assert list(model.feature_names_in_[:2]) == ["TBCE", "TBCE-1"]
    as_scanpy_reads_it = anndata.AnnData(COUNTS, var=pd.DataFrame(index=symbols))
    assert_allclose(model.transform(as_scanpy_reads_it), model.transform("v2.h5"))
    proteins = sfa.PCA(2).fit(sfa.open_data("v3.h5", sel={"feature_types": "Antibody Capture"}))
    assert_allclose(proteins.transform("v3.h5"), sfa.PCA(2).fit_transform(COUNTS[:, 15:]), atol=1e-9)
    with h5py.File("v2.h5", "a") as file:
        file.copy("hg19", "mm10")
    with pytest.raises(ValueError, match="genomes 'hg19', 'mm10'"):
        sfa.open_data("v2.h5")
    check(sfa.PCA(2).fit("v2.h5/mm10"), COUNTS)


def test_a_loom_file_has_cells_as_samples():
    with h5py.File("a.loom", "w") as file:
        file.create_dataset("matrix", data=COUNTS.T, chunks=(8, 8))
        file["layers/spliced"] = 2 * COUNTS.T
        file["row_attrs/Gene"] = np.array(GENES, "S")
        file["col_attrs/batch"] = BATCH.astype("S")
    assert list(sfa.PCA(2).fit("a.loom").feature_names_in_) == GENES
    check(sfa.PCA(2).fit(sfa.open_data("a.loom", "spliced", sel={"batch": "a"})), 2 * COUNTS[::3])
    check(sfa.PCA(2).fit("a.loom/matrix"), COUNTS)


def read(path):
    return anndata.read_zarr(path) if path.endswith("zarr") else anndata.read_h5ad(path)


@pytest.mark.parametrize("form", ["memory", "h5ad", pytest.param("zarr", marks=slow)])
def test_annotate(form):
    model = sfa.PCA(2, feature_weights="highly_variable").fit(cells())
    data = given(cells()[:, ::-1].copy(), form)
    sfa.PCA(3).fit(data).annotate(data)
    model.annotate(data)
    model.annotate(data, "other")
    found = data if form == "memory" else read(data)
    assert_allclose(found.obsm["X_pca"], (COUNTS - COUNTS.mean(0)) @ found.varm["PCs"][::-1], atol=1e-9)
    assert not found.varm["PCs"][::-1][~VARIABLE].any()
    assert_array_equal(found.uns["pca"]["variance"], model.explained_variance_)
    assert found.uns["other"]["params"] == {
        "zero_center": True,
        "use_highly_variable": True,
        "mask_var": "highly_variable",
    }
    assert_array_equal(found.X.toarray()[:, ::-1], COUNTS)


@pytest.mark.parametrize("form", ["h5ad", pytest.param("zarr", marks=slow)])
def test_an_interrupted_annotate_leaves_the_earlier_results(form, monkeypatch, tmp_path):
    path = given(cells(), form)
    sfa.PCA(3).fit(path).annotate(path)
    write = to_anndata._write

    def interrupted(parent, name, value):
        if name == "variance":
            raise KeyboardInterrupt
        return write(parent, name, value)

    monkeypatch.setattr(to_anndata, "_write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sfa.PCA(2).fit(path).annotate(path)
    found = read(path)
    assert found.obsm["X_pca"].shape[1] == found.varm["PCs"].shape[1] == len(found.uns["pca"]["variance"]) == 3
    assert [item.name for item in tmp_path.iterdir()] == [path]


@slow
@pytest.mark.filterwarnings("ignore")
def test_other_models_have_keys_of_their_own():
    path = given(cells(), "h5ad")
    for model in (sfa.PPCA(2), sfa.FactorAnalysis(2), sfa.ICA(2), sfa.MixtureOfFactorAnalyzers(2, 1)):
        model.fit(path).annotate(path)
    found = read(path)
    assert set(found.obsm) == {"X_e", "X_ppca", "X_fa", "X_ica", "X_mfa"}
    assert set(found.varm) == {"ppca_loadings", "fa_loadings", "ica_loadings"}
    with pytest.raises(ValueError, match="annotate"):
        sfa.write(COUNTS, f"{given(cells(), 'zarr')}/obsm/X_pca")


@slow
@pytest.mark.filterwarnings("ignore")
def test_scanpy_takes_the_results_for_its_own():
    scanpy = pytest.importorskip("scanpy")
    theirs = cells()
    scanpy.pp.pca(theirs, 3, mask_var="highly_variable")
    path = given(cells(), "h5ad")
    sfa.PCA(3, feature_weights="highly_variable").fit(path).annotate(path)
    ours = scanpy.read_h5ad(path)
    assert_allclose(abs(ours.obsm["X_pca"]), abs(theirs.obsm["X_pca"]), atol=1e-4)
    assert_allclose(abs(ours.varm["PCs"]), abs(theirs.varm["PCs"]), atol=1e-5)
    assert_allclose(ours.uns["pca"]["variance_ratio"], theirs.uns["pca"]["variance_ratio"], rtol=1e-5)
    scanpy.pp.neighbors(ours, 5, use_rep="X_pca", transformer="sklearn")
    scanpy.pl.pca(ours, color="batch", annotate_var_explained=True, show=False)
    scanpy.pl.pca_loadings(ours, n_points=6, show=False)


def batches_in(form, batches):
    if form == "memory":
        return batches
    for number, batch in enumerate(batches):
        batch.copy().write_h5ad(f"{number}.h5ad")
    return "*.h5ad"


@pytest.mark.parametrize("form", ["memory", "h5ad"])
def test_genes_that_only_a_later_batch_has_count_in_its_totals(form):
    data = batches_in(form, [cells()[:30, :19], cells()[30:, ::-1]])
    gappy = COUNTS.copy()
    gappy[:30, 19] = np.nan
    logs = np.log1p(1e4 * gappy / np.nansum(gappy, axis=1, keepdims=True))
    check(sfa.PCA(2, preprocess=["total", "log1p"], feature_weights="highly_variable").fit(data), logs[:, VARIABLE])
    model = sfa.PCA(2, preprocess=["total", "log1p"]).fit(cells()[:, :19])
    assert_allclose(np.asarray(model.transform(data))[30:], model.transform(cells()[30:]), atol=1e-9)
    with pytest.raises(sfa.DoubtError, match="lacks 10: 'g10'"):
        sfa.PCA(2).fit(batches_in(form, [cells()[:30, :10], cells()[30:]]))


def test_totals_over_far_fewer_or_more_genes_are_doubts():
    model = sfa.PCA(2, preprocess="total", feature_weights="highly_variable").fit(cells())
    with pytest.raises(sfa.DoubtError, match="before any features were left out"):
        model.transform(cells()[:, VARIABLE])
    with pytest.raises(sfa.DoubtError, match="totals over 5 features"):
        sfa.PCA(2, preprocess="total").fit(cells()[:, :5]).transform(cells())


@pytest.mark.parametrize("missing", ["raise", "drop_rows"])
def test_an_absent_gene_stops_a_model_that_takes_no_gaps(missing):
    model = sfa.PCA(2, missing=missing).fit(cells())
    for method in (model.transform, model.partial_fit):
        with pytest.raises(ValueError, match="g0"):
            method(cells()[:, 1:])


def test_an_update_says_that_it_cannot_take_gaps_as_means():
    data = batches_in("h5ad", [cells()[:30], cells()[30:, 1:]])
    with pytest.raises(ValueError, match=r'update with missing="mean" .* such as g0. Use missing="marginalize"'):
        sfa.update(sfa.PCA(2, missing="mean"), data, "state")
    assert sfa.update(sfa.PCA(2), data, "state").rows == 60


@slow
@pytest.mark.filterwarnings("ignore")
def test_an_update_takes_batches_with_more_genes():
    batches = [cells()[:20, :18], cells()[20:40, :19], cells()[40:, ::-1]]
    batched = sfa.PCA(2, preprocess=["total", "log1p"])
    for number, batch in enumerate(batches):
        batch.copy().write_h5ad(f"{number}.h5ad")
        batched.partial_fit(batch)
        for _ in range(2):
            assert sfa.update(sfa.PCA(2, preprocess=["total", "log1p"]), "*.h5ad", "state").rows == 20 * (number + 1)
    assert_allclose(sfa.load("state/latest.zarr").explained_variance_, batched.explained_variance_)
