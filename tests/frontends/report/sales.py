"""A file as people save it, whose first four rows have a wrong `amount`."""

import csv

LONG_NOTE = 'a "long"\r\nnote ' * 40
HEADER = ["order_id", "day", "us_day", "total", "balance", "rate", "price", "note", "amount"]
WRONG_ROWS = [
    ["007", "07-Jun-2025", "01/18/26", "1,220.29", "-137,94", "10%", "1.10", "=1+1", "£5200.85"],
    [
        "008",
        "15-Apr-2025",
        "12/01/25",
        "980.10",
        "-20,50",
        "11%",
        "1.20",
        "Zoë  Müller",
        "£5100.00",
    ],
    ["009", "01-Jan-2026", "02/03/25", "10,005.00", "8,25", "12%", "1.30", LONG_NOTE, "£5300.10"],
    ["010", "20-Dec-2024", "11/30/26", "75.00", "100,00", "10%", "1.40", "", "5o.00"],
]
# By column, the `order_id` of `WRONG_ROWS` in ascending order of that column's values.
ASCENDING_IDS = {
    "day": ["010", "008", "007", "009"],
    "us_day": ["009", "008", "007", "010"],
    "total": ["010", "008", "007", "009"],
    "balance": ["007", "008", "009", "010"],
    "amount": ["008", "007", "009", "010"],
}


def write_sales_file(path):
    rows = [
        [
            f"{i:03}",
            f"{1 + i % 28:02}-Mar-2025",
            f"03/{1 + i % 28:02}/25",
            f"{1000 + i:,.2f}",
            f"{i},50",
            f"{10 + i % 3}%",
            "1.50",
            "ok",
            f"£{50 + i % 7}.85",
        ]
        for i in range(11, 300)
    ]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([HEADER, *WRONG_ROWS, *rows])


def read_csv_rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))
