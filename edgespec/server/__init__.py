"""The daemon: a thin shell that connects the verifier to the network, to a clock and to the target model.

`daemon` starts and stops everything. A request enters at `servicer` (gRPC), and `calls` carries it to the verifier.
`step_loop` runs the verifier's batches on the target, and the commits go back out the same way.
"""

import os

# gRPC's own log would repeat each error in another form. gRPC reads this variable when it is first imported.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
