import pytest

ECHO = ("run", "app.py:echo", "--json", "--input")
PROMPTS = ["Café, bitte; danke", 'Two\nlines and "quotes"']
COMMAS = 'id,prompt\n007,"Café, bitte; danke"\n8,"Two\nlines and ""quotes"""\n'
SEMICOLONS = 'id;prompt\n007;"Café, bitte; danke"\n8;"Two\nlines and ""quotes"""\n'
TABS = 'id\tprompt\n007\tCafé, bitte; danke\n8\t"Two\nlines and ""quotes"""\n'
FORMS = {
    "plain": COMMAS,
    "excel": "\ufeff" + COMMAS.replace("\n", "\r\n"),
    "old mac": COMMAS.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "sep line": "sep=;\n" + SEMICOLONS,
    "tabs": TABS,
    "title": "Prompt\nExported on Monday, by Sam\n,\n" + COMMAS,
    "empty rows and columns": COMMAS.replace("prompt\n", "prompt,,\n,,,\n\n") + " , ,\n",
    "typed headings": COMMAS.replace("id,prompt", "ID , Prompt ").replace("007,", "007, "),
    "repeated header": COMMAS.replace("\n8,", "\n\ufeffid,prompt\n8,"),
    "text formula": COMMAS.replace("007", '="007"'),
}


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_the_forms_that_spreadsheets_save_give_the_same_tasks(cli, text):
    ran = cli(*ECHO, cli.write("tasks.csv", text))
    assert [record["output"] for record in ran.records] == PROMPTS
    assert [record["id"] for record in ran.records] == ["007", "8"]


def test_csv_is_recognized_on_standard_input_and_json_lines_under_any_name(cli):
    assert [record["output"] for record in cli(*ECHO, "-", input=TABS).records] == PROMPTS
    assert cli(*ECHO, cli.write("a.csv", '{"prompt": "a"}')).records[0]["output"] == "a"


def test_a_single_column_keeps_its_unquoted_commas_and_a_long_cell(cli):
    ran = cli(*ECHO, cli.write("tasks.csv", f"prompt\nYes, please; now\n{'x' * 200_000}\n"))
    assert [record["output"] for record in ran.records] == ["Yes, please; now", "x" * 200_000]


def test_columns_become_fields_and_other_columns_are_named(cli):
    text = 'Prompt,User ID,tags,data,data.Order,Notes\ndetails,042,"a, b","{""n"": 1}",A7,private\n'
    ran = cli(*ECHO, cli.write("tasks.csv", text + "details,,,,,\n"), "--user", "sam")
    assert [record["output"] for record in ran.records] == [
        {"data": {"n": 1, "Order": "A7"}, "tags": ["a", "b"], "user": "042"},
        {"data": {}, "tags": [], "user": "sam"},
    ]
    assert "These columns are ignored: Notes." in ran.err and '"data.Notes"' in ran.err


def test_bad_rows_are_named_by_their_row_number_and_the_rest_run(cli):
    rows = [
        "user_id,data,prompt",
        ',,"two\nlines"',
        ",,a, b",
        'sam,"{""total"": 9}",',
        ",[1],a",
        "1.2E+15,,a",
        ",{total: 9},a",
    ]
    ran = cli(*ECHO, cli.write("tasks.csv", "\n".join([*rows, ",,last"])))
    assert [r["line"] for r in ran.records if r["status"] == "completed"] == [2, 8]
    assert "line 3: error: The row has 4 cells, but the header has 3." in ran.err
    assert "line 4: error: The prompt cell is empty." in ran.err
    assert "line 5: error: The data cell must hold a JSON object" in ran.err
    assert "line 6: error: The user_id 1.2E+15 looks like a long number" in ran.err
    assert "line 7: error: Cannot read the data cell '{total: 9}'." in ran.err


@pytest.mark.parametrize(
    ("name", "encoding"), [("a.csv", "cp1252"), ("a.csv", "utf-16"), ("a.txt", "utf-16")]
)
def test_another_encoding_is_refused_until_it_is_named(cli, name, encoding):
    file = cli.write(name, TABS.encode(encoding))
    refused = cli(*ECHO, file)
    assert (refused.code, refused.out) == (2, "")
    assert "is not utf-8 text" in refused.err and f"--encoding {encoding}" in refused.err
    assert [r["output"] for r in cli(*ECHO, file, "--encoding", encoding).records] == PROMPTS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.csv",
            "id,question\n1,a\n",
            "no column named \"prompt\". Its first row is 'id,question'",
        ),
        ("a.csv", "prompt,Prompt\na,b\n", "2 columns named 'prompt'"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "Row 3 of a.csv is not valid CSV"),
        ("a.csv", "prompt\na\0b\n", "it has a NUL character"),
        ("a.xlsx", "PK\x03\x04", "is a workbook"),
    ],
)
def test_a_file_that_cannot_be_read_runs_nothing(cli, name, text, message):
    ran = cli("run", "app.py:depot", "--input", cli.write(name, text))
    assert (ran.code, cli.lines("began")) == (2, [])
    assert message in ran.err and ran.err.count("\n") == 1


def test_saving_a_sheet_in_another_form_does_not_run_its_rows_again(stored):
    stored(*ECHO, stored.write("tasks.csv", COMMAS))
    resaved = SEMICOLONS.replace("prompt", "prompt;notes").replace("\n", "\r\n")
    assert "(2 from the store)" in stored(*ECHO, stored.write("tasks.csv", resaved)).err
