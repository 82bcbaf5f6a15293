import os

from hypothesis import settings

os.environ["HF_HUB_OFFLINE"] = "1"  # tests reach no network
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and tests run side by side

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
