"""The pictures that scoring has not given: the steps between trials, and the trials of a run that had no scorer.

Drawing runs the user's code, so it is done here and the report only reads. `schedule` picks the networks and shares out
the time, and `drawers` say in which process each is profiled.
"""

from .schedule import store_drawings as store_drawings
