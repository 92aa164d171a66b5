"""The DataFrame that users get."""

import pandas as pd


class Frame(pd.DataFrame):
    """A DataFrame whose cells stay text in a notebook, where "$5 or $6" would be typeset as maths."""

    @property
    def _constructor(self) -> type["Frame"]:
        return Frame

    def _repr_html_(self) -> str | None:
        with pd.option_context("display.html.use_mathjax", False):
            html: str | None = pd.DataFrame(self)._repr_html_()  # type: ignore[operator]
        return html
