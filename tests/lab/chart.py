"""The README's chart of start times."""

ROWS = ("a job's first start", "a later step", "16 ranks, with srun")
WAYS = {
    "sdocker": ("sdocker", "#1a7f64"),
    "no-admin": ("with no admin", "#1a7f64"),
    "apptainer": ("Apptainer", "#8c959f"),
    "docker": ("docker run", "#8c959f"),
}
LEFT, LONGEST, LINE = 110, 410, 20


def draw(rows):
    """Each group has a scale of its own."""
    parts, y = [], 0
    for title in filter(rows.__contains__, ROWS):
        times = {way: rows[title][way] for way in WAYS if way in rows[title]}
        y += LINE + 6
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{title[0].upper()}{title[1:]}</text>')
        for way, time in times.items():
            (label, colour), width = WAYS[way], round(LONGEST * time / max(times.values()))
            y += LINE
            parts.append(f'<text x="10" y="{y}">{label}</text>')
            parts.append(f'<rect x="{LEFT}" y="{y - 13}" width="{width}" height="16" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + width + 6}" y="{y}">{time:.0f} ms</text>')
    size = f'width="600" height="{y + 14}"'
    top = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([top, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>", ""])
