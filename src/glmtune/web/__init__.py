"""`glmtune ui`: a local web page that runs the other commands as child processes. It never imports torch.

`server` starts it, `app` has the routes, `guard` and `workspace` keep it private, and `static/js/main.js` is the page.
"""
