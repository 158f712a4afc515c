from tests.unattended.conftest import in_empty_folder, reads

__all__ = ["in_empty_folder", "reads"]
