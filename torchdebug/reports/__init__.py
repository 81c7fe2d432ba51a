"""Plain data that holds no tensor, frame or module, and its text, HTML and figures."""
