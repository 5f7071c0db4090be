import django

django.setup()

from shop_chores import app as app  # noqa: E402
