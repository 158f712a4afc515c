"""Types that every layer shares."""

from typing import Any, ClassVar, TypeAlias

from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


class Storable:
    """Base of the dataclasses that a checkpoint may hold. Their class and field names are a stored format."""

    registry: ClassVar[dict[str, type]] = {}

    def __init_subclass__(cls) -> None:
        Storable.registry[cls.__name__] = cls

    def upgraded(self) -> Any:
        """What a stored value is loaded as. A class that is no longer written gives its successor."""
        return self
