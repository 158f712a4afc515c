"""From raw counts in an .h5ad file to the scores of the chosen genes: against scanpy."""

import numpy as np

from benchmarks import errors
from benchmarks.trial import Trial
from benchmarks.workloads import load_reference


def ours(trial: Trial) -> None:
    import scalable_fa as sfa
    from benchmarks.contenders.ours import _settings

    chosen = load_reference(trial.store)["chosen"]
    model = sfa.PCA(trial.n_components, preprocess=["total", "log1p"], feature_weights=chosen)
    with _settings(trial):
        trial.measurement.planned_bytes = int(sfa.plan(model, trial.path).peak_bytes)
        trial.time(lambda: model.fit_transform(trial.path).compute())
    trial.measurement.passes = int(model.n_passes_)
    trial.judge(errors.singular_values_of_chosen, model.singular_values_)


def scanpy_pca(trial: Trial) -> None:
    import scanpy as sc

    def singular_values() -> np.ndarray:
        cells = sc.read_h5ad(trial.path)
        sc.pp.normalize_total(cells, target_sum=1e4)
        sc.pp.log1p(cells)
        sc.pp.pca(cells, trial.n_components, mask_var="highly_variable")
        return np.sqrt(cells.uns["pca"]["variance"] * (cells.n_obs - 1))

    trial.judge(errors.singular_values_of_chosen, trial.time(singular_values))
