"""Finds and starts Chromium, for the dashboard's tests and its benchmark."""

import os
import shutil

HOW_TO_GET_IT = (
    "Chromium was not found: install it (apt install chromium), or set CALLBOARD_CHROMIUM to its path"
)


def find_chromium():
    names = [os.environ.get("CALLBOARD_CHROMIUM"), "chromium", "chromium-browser", "google-chrome"]
    return next(filter(None, map(shutil.which, filter(None, names))), None)


async def launch(playwright):
    return await playwright.chromium.launch(executable_path=find_chromium(), args=["--disable-gpu"])
