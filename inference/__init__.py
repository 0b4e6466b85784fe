from dubio.inference.samplers.nuts import NUTS
from dubio.inference.sampling import sample
from dubio.inference.trace import Trace
from dubio.inference.fitting import fit
from dubio.inference.exact import Exact
from dubio.inference.ensemble import Ensemble
