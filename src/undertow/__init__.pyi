from .data import Sequences as Sequences
from .errors import ImpossibleEvidence as ImpossibleEvidence
from .errors import TooLarge as TooLarge
from .errors import UndertowError as UndertowError
from .io.models import load as load
from .results import Path as Path
from .results import Posterior as Posterior
from .results import Sample as Sample
