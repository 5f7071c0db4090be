from .inputs import ScheduleOptions as ScheduleOptions
from .inputs import Target as Target
from .inputs import new_schedule as new_schedule
