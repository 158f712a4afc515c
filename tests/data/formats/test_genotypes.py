"""Genotypes from .bed files and VCF-Zarr stores, and the matching of their alleles."""

import os
import pickle
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import scalable_fa as sfa

pytest.importorskip("bed_reader")

AS_PLINK = {"standardize": "binomial", "missing": "mean"}
PEOPLE = 31
WIDTH = 40
VARIANTS = [["1", f"rs{number}", 100 + number, "A", "G"] for number in range(WIDTH)]


@pytest.fixture
def calls():
    rng = np.random.default_rng(0)
    values = rng.binomial(2, rng.beta(2, 2, (3, WIDTH))[np.arange(PEOPLE) % 3]).astype(float)
    values[rng.random(values.shape) < 0.03] = np.nan
    return values


def write_bed(path, values, variants=VARIANTS, people=None):
    """The three files, packed here as PLINK's specification says."""
    codes = np.array([3, 2, 0, 1])[np.nan_to_num(values.T, nan=3).astype(int)]
    quads = np.pad(codes, ((0, 0), (0, -len(values) % 4))).reshape(len(codes), -1, 4)
    Path(path).write_bytes(b"\x6c\x1b\x01" + (quads @ [1, 4, 16, 64]).astype("u1").tobytes())
    path.with_suffix(".bim").write_text("".join("{} {}\t0 {} {} {}\n".format(*row) for row in variants))
    people = people or [f"f p{number}" for number in range(len(values))]
    path.with_suffix(".fam").write_text("".join(f"{person} 0 0 0 -9\n" for person in people))
    return path


def changed(changes):
    """`VARIANTS`, of which some have other alleles."""
    return [[*row[:3], *changes.get(at, row[3:])] for at, row in enumerate(VARIANTS)]


def turned(values, columns):
    values = values.copy()
    values[:, columns] = 2 - values[:, columns]
    return values


def test_hapmap_gives_plinks_eigenvalues(shared):
    model = sfa.PCA(4, **AS_PLINK).fit(shared / "genotypes/hapmap3.bed")
    assert_allclose(model.explained_variance_, [385.2672, 344.5204, 101.8478, 89.0958], rtol=1e-5)
    assert model.n_passes_ == 1


def test_people_and_variants_get_unique_names(tmp_path):
    ids = [("NA", 5, "C"), (".", 6, "C"), ("rs1", 7, "C"), ("rs1", 7, "T"), (".", 6, "C")]
    variants = [["X", name, position, allele, "A"] for name, position, allele in ids]
    values = np.array([[0, 1, 2, np.nan, 0], [2, 2, 1, 0, 0]])
    data = sfa.open_data(write_bed(tmp_path / "a.b.bed", values, variants, ["a 01", "b 01"]))
    assert_array_equal(data.dosage, values)
    assert list(data.samples) == ["a_01", "b_01"]
    assert list(data.variants) == ["NA", "X:6:A:C", "X:7:A:C", "X:7:A:T", "X:6:A:C#2"]


def test_damaged_files_are_named(tmp_path, calls):
    path = write_bed(tmp_path / "a.bed", calls)
    with pytest.raises(ValueError, match=r"Give the \.bed file"):
        sfa.open_data(path.with_suffix(".bim"))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="cut short"):
        sfa.open_data(path)
    path.with_suffix(".fam").unlink()
    with pytest.raises(FileNotFoundError, match=r"a\.fam"):
        sfa.open_data(path)
    path.write_text("chr1\t10\t20\n")
    with pytest.raises(ValueError, match="not a PLINK"):
        sfa.open_data(path)


def test_chromosomes_join_in_order_with_people_by_id(tmp_path, calls):
    people = [f"f p{number}" for number in range(PEOPLE)]
    write_bed(tmp_path / "chr2.bed", calls[:, :25], [["2", *row[1:]] for row in VARIANTS[:25]])
    write_bed(tmp_path / "chr10.bed", calls[::-1, 25:], [["10", *row[1:]] for row in VARIANTS[25:]], people[::-1])
    data = pickle.loads(pickle.dumps(sfa.open_data(tmp_path / "chr*.bed")))
    assert_array_equal(data.dosage, calls)
    assert_array_equal(sfa.open_data(tmp_path / "chr*.bed", sel={"chromosome": 10}).dosage, calls[:, 25:])
    write_bed(tmp_path / "chr2_copy.bed", calls[:, :2], [["2", *row[1:]] for row in VARIANTS[:2]])
    with pytest.raises(ValueError, match="rs0 of the same people again"):
        sfa.open_data(tmp_path / "chr*.bed")


def test_cohorts_join_with_the_alleles_of_the_first(tmp_path, calls):
    write_bed(tmp_path / "a.bed", calls[:20])
    others = [f"f q{number}" for number in range(PEOPLE - 20)]
    write_bed(tmp_path / "b.bed", turned(calls[20:], [3])[:, ::-1], changed({3: "GA"})[::-1], others)
    assert_array_equal(sfa.open_data(tmp_path / "*.bed").dosage, calls)
    write_bed(tmp_path / "b.bed", calls[20:, 1:], VARIANTS[1:], others)
    with pytest.raises(ValueError, match="neither the same people nor the same variants"):
        sfa.open_data(tmp_path / "*.bed")


def write_vcz(path, genotypes, alleles, **more):
    size = len(genotypes)
    arrays = {
        "call_genotype": (("variants", "samples", "ploidy"), np.array(genotypes, "i1")),
        "variant_allele": (("variants", "alleles"), np.array(alleles, object)),
        "variant_position": ("variants", 100 + np.arange(size)),
        "variant_contig": ("variants", np.zeros(size, "i1")),
        "contig_id": ("contigs", np.array(["chr1"], object)),
    }
    encoding = {"call_genotype": {"chunks": (7, 3, 2)}}
    xr.Dataset(arrays | more).to_zarr(path, zarr_format=2, encoding=encoding, write_empty_chunks=True)
    return path


def test_vcf_zarr_counts_alternates_in_any_ploidy(tmp_path):
    genotypes = [[[0, 0], [0, 1], [1, 2], [2, 0]], [[1, -2], [0, -2], [-1, -2], [-1, 1]]]
    ids = ("samples", np.array(list("abcd"), object))
    path = write_vcz(tmp_path / "a.vcz", genotypes, [["A", "C", "T"], ["G", "C", ""]], sample_id=ids)
    data = sfa.open_data(path)
    assert_array_equal(data.dosage.T, [[0, 1, 2, 1], [2, 0, np.nan, np.nan]])
    assert list(data.samples) == list("abcd")
    assert list(data.variants) == ["chr1:100:A:C,T", "chr1:101:G:C"]
    assert sfa.open_data(path, "call_genotype").call_genotype.shape == (2, 4, 2)


def test_a_saved_model_turns_alleles_round(tmp_path, calls):
    calls[:, 4] = 0
    sfa.PCA(2, **AS_PLINK).fit(write_bed(tmp_path / "a.bed", calls, changed({4: "0G"}))).save(tmp_path / "model")
    model = sfa.load(tmp_path / "model")
    calls[:, 5] = 2
    expected = model.transform(calls)
    variants = changed({0: "GA", 1: "TC", 2: "CT", 3: "ga", 4: "GA", 5: "0A"})
    variants[6][1] = "renamed"
    variants += [["1", "extra", 100, "C", "G"]]
    values = np.c_[turned(calls, [0, 2, 3, 4, 5]), np.ones(PEOPLE)]
    path = write_bed(tmp_path / "b.bed", values[:, ::-1], variants[::-1])
    for data in (path, sfa.open_data(path).dosage.compute().T):
        assert_allclose(model.transform(data), expected, atol=1e-4)
    genotypes = np.where(np.isnan(calls.T)[..., None], -1, calls.T[..., None] <= [0, 1])
    store = write_vcz(tmp_path / "c.vcz", genotypes, [["A", "G"]] * WIDTH)  # no ids, and G is counted
    assert_allclose(model.transform(store), expected, atol=1e-4)


def test_alleles_in_doubt_are_refused_or_gaps(tmp_path, calls):
    model = sfa.PCA(2, **AS_PLINK).fit(write_bed(tmp_path / "a.bed", calls, changed({0: "AT"})))
    same_strand = write_bed(tmp_path / "b.bed", turned(calls, [0]), changed({0: "TA"}))
    assert_allclose(model.transform(same_strand), model.transform(calls), atol=1e-4)
    for changes, column, text in [({0: "AT", 1: "TC"}, 0, "strand"), ({0: "AT", 2: "AC"}, 2, r"rs2 \(A/C for A/G")]:
        path = write_bed(tmp_path / "c.bed", calls, changed(changes))
        with pytest.raises(sfa.DoubtError, match=text):
            model.transform(path)
        gappy = np.where(np.arange(WIDTH) == column, np.nan, calls)
        with dask.config.set({"scalable_fa.trust": ["alleles"]}):
            assert_allclose(model.transform(path), model.transform(gappy), atol=1e-4)


def test_a_large_file_is_read_again_and_not_copied(tmp_path):
    path = write_bed(tmp_path / "a.bed", np.zeros((2000, 1)), VARIANTS[:1])
    path.with_suffix(".bim").write_text("".join(f"1 rs{number} 0 {number} A G\n" for number in range(50_000)))
    os.truncate(path, 3 + 500 * 50_000)
    with dask.config.set({"scalable_fa.memory": "1GiB"}):
        plan = sfa.plan(sfa.PCA(2, solver="gram", **AS_PLINK), path)
    assert (plan.passes, plan.scratch_bytes) == (2, 0)


def test_a_checkpoint_knows_its_alleles(tmp_path, calls):
    path = write_bed(tmp_path / "a.bed", calls)
    sfa.PCA(2, **AS_PLINK).fit(path, checkpoint=tmp_path / "progress")
    assert sfa.PCA(2, **AS_PLINK).fit(path, checkpoint=tmp_path / "progress").n_passes_ == 0
    write_bed(path, calls, changed({0: "GA"}))
    with pytest.raises(ValueError, match="checkpoint"):
        sfa.PCA(2, **AS_PLINK).fit(path, checkpoint=tmp_path / "progress")


@pytest.mark.slow
def test_an_update_fills_gaps_with_dosages(tmp_path, calls):
    calls[:, :3] *= np.arange(PEOPLE)[:, None] % 3 == 0  # whose fills fall below zero
    write_bed(tmp_path / "a.bed", calls)
    sfa.update(sfa.PCA(2, standardize="binomial"), tmp_path / "*.bed", tmp_path / "state")
    people = [f"f q{number}" for number in range(PEOPLE)]
    write_bed(tmp_path / "b.bed", turned(calls, [7])[::-1], changed({7: "GA"}), people)
    sfa.update(sfa.PCA(2, standardize="binomial"), tmp_path / "*.bed", tmp_path / "state")
    model = sfa.load(tmp_path / "state/latest.zarr")
    assert model.n_samples_ == 2 * PEOPLE
    assert_allclose(model.mean_, np.nanmean(calls, axis=0), atol=0.1)


@pytest.mark.slow
def test_a_cluster_reads_bed_files(tmp_path, calls):
    from distributed import Client

    path = write_bed(tmp_path / "a.bed", calls)
    expected = sfa.PCA(2, **AS_PLINK).fit(calls).transform(calls)
    swapped = write_bed(tmp_path / "b.bed", turned(calls, [0]), changed({0: "GA"}))
    with Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        assert_allclose(sfa.PCA(2, **AS_PLINK).fit(path).transform(swapped), expected, atol=1e-4)
