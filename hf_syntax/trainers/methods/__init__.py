"""The retention methods. To add one, subclass `RetentionMethod` in a new module and list it here."""

from .base import RetentionMethod
from .ewc import EWCMethod
from .pcgrad import PCGradMethod
from .replay import ReplayMethod

RETENTION_METHODS: dict[str, type[RetentionMethod]] = {
    "pcgrad": PCGradMethod,
    "ewc": EWCMethod,
    "replay": ReplayMethod,
}
