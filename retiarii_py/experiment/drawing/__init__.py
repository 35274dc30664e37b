"""Pictures of candidates for the report. Drawing runs the user's code, so it is done here and the report only reads.

`schedule` picks the networks and shares out the time, `drawers` say in which process each is drawn, and `dataflow`
draws one. The result goes into the store's `Gallery`.
"""

from .schedule import store_drawings as store_drawings
