"""tokens.html, read back."""

import html.parser


class Page(html.parser.HTMLParser):
    """Its tags, and for each table row its text and each token's number."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.rows = set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}
        if tag == "tr":
            self.rows.append({"th": "", "td": "", "numbers": []})
        if tag == "span":
            self.rows[-1]["numbers"].append(float(dict(attributes)["title"]))
        self.cell = tag if tag in ("th", "td") else "td" if tag == "span" else None

    def handle_endtag(self, tag):
        self.cell = None

    def handle_data(self, text):
        if getattr(self, "cell", None):
            self.rows[-1][self.cell] += text
