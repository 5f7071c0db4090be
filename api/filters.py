from .inputs import make_filter as make_filter
