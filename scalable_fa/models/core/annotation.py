"""A model's results as the elements that scanpy keeps in an AnnData."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from scalable_fa.algebra.types import Array
from scalable_fa.data.align.names import are_names, find_names
from scalable_fa.data.files.alike import open_alike
from scalable_fa.data.formats.objects import is_anndata_object
from scalable_fa.data.locations import find, is_path
from scalable_fa.data.output.to_anndata import Elements, root_of, stored_genes, write_elements
from scalable_fa.data.reading import Reading
from scalable_fa.engine.budget.resources import require_memory
from scalable_fa.models.storage.stores import library_class

SHORT_NAMES = {"FactorAnalysis": "fa", "MixtureOfFactorAnalyzers": "mfa"}


def annotate(model: Any, adata: Any, key: str | None) -> None:
    """Add a model's results to an AnnData, to those at a path, or to each of a list."""
    if key is not None and (not isinstance(key, str) or not key or "/" in key or key.startswith(".")):
        raise ValueError(f'key must be a name with no slash, such as "X_pca_hvg", not {key!r}.')
    if isinstance(adata, list | tuple):
        for item in adata:
            annotate(model, item, key)
    elif is_path(adata):
        places = find(adata)
        for place, root in [(place, root_of(place)) for place in places]:
            path = "/".join(filter(None, [place.path, place.inner]))
            data = open_alike(path, Reading(), model.layout_)
            write_elements(root, _elements(model, data, stored_genes(root), key))
    elif is_anndata_object(adata):
        for (group, name), value in _elements(model, adata, adata.var_names, key).items():
            getattr(adata, group)[name] = value
    else:
        raise TypeError(f"annotate takes an AnnData, or the path of one, not a {type(adata).__name__}.")


def _elements(model: Any, data: Any, genes: pd.Index, key: str | None) -> Elements:
    """The scores of some cells, the components along their `genes`, and what describes the fit."""
    kind = library_class(model).__name__
    name = SHORT_NAMES.get(kind, kind.lower())
    scores = model.transform(data)
    require_memory(2 * scores.nbytes, "Holding the scores", "Write them with sfa.write")
    elements: dict[tuple[str, str], Any] = {("obsm", key or f"X_{name}"): np.asarray(scores)}
    if (loadings := _along_genes(model, genes)) is not None:
        elements["varm", key or ("PCs" if name == "pca" else f"{name}_loadings")] = loadings
    mask = model.feature_weights if isinstance(model.feature_weights, str) else None
    layer = next(iter(getattr(model.reading_, "variables", ())), "X")
    params: dict[str, Any] = {
        "zero_center": bool(getattr(model, "center", True)),
        "use_highly_variable": mask == "highly_variable",
    }
    params |= ({"mask_var": mask} if mask else {}) | ({} if layer == "X" else {"layer": layer})
    shares = {"variance": "explained_variance_", "variance_ratio": "explained_variance_ratio_"}
    found = {label: np.array(vars(model)[own]) for label, own in shares.items() if vars(model).get(own) is not None}
    return elements | {("uns", key or name): {"params": params, **found}}


def _along_genes(model: Any, genes: pd.Index) -> Array | None:
    """The components as (genes, components), with 0 for a gene that is not used; None if they are not of genes."""
    components = np.nan_to_num(model.components_)
    names = model.layout_.column_labels()
    if components.ndim != 2:  # a mixture has a set for each cluster
        return None
    if not are_names(names):
        is_embedding = bool(getattr(model.reading_, "variables", ()))
        return None if is_embedding or components.shape[1] != len(genes) else components.T.copy()
    places = find_names(genes, names)
    return np.where(places[:, None] >= 0, components.T[places], 0) if (places >= 0).any() else None
