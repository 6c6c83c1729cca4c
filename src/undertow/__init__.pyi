from .errors import ImpossibleEvidence as ImpossibleEvidence
from .errors import TooLarge as TooLarge
from .errors import UndertowError as UndertowError
from .io.models import load as load
