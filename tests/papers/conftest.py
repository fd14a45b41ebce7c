from tests.reporting.conftest import unrendered

__all__ = ["unrendered"]
