"""The legal configs of each architecture, and the cost model that ranks them."""
