from dubio.inference.samplers.nuts import NUTS
from dubio.inference.sampling import sample
from dubio.inference.trace import Trace
