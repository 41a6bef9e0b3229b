"""The HTML pages and their figures, and the web application that serves the review page."""
