"""What runs an executable: models, streams, pools, the disk cache and loaded libraries."""

from lstmc.pickles import keep_old_names

keep_old_names(__name__)
