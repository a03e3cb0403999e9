"""The trained model that the package includes. Its card is `english-set/README.md`."""

from pathlib import Path

PACKAGED_MODEL = str(Path(__file__).with_name("english-set"))
