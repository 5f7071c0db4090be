import json
import os

SECRET_KEY = "for tests"
INSTALLED_APPS = ["django.contrib.contenttypes"]
ROOT_URLCONF = "shop_web"
ALLOWED_HOSTS = ["127.0.0.1"]
DATABASES = {"default": json.loads(os.environ["SHOP_DATABASE"])}
