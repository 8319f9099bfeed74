from pathlib import Path


def test_every_command_that_runs_a_model_takes_an_endpoint(cli, served):
    Path("rows.csv").write_text("id,q,a\n1,one,ONE\n2,two,no\n")
    assert "llama" in cli("endpoints").ok().out
    found = cli("generate endpoint:big rows.csv --json --template", "is {q}").json_lines()
    assert [each["prediction"]["text"] for each in found] == ["IS ONE", "IS TWO"]
    assert cli("predict endpoint:vectors --input abb --json").json_lines()[0]["prediction"] == [1, 2, 0]
    found = cli("evaluate endpoint:big rows.csv --prompt q --completion a --generate --json").json()
    assert found["metrics"]["exact_match"] == 0.5
    own = f"--endpoint-url {served.url} --endpoint-model small"
    assert "HI" in cli(f"generate endpoint:mine --input hi {own}").ok().out
    assert served.calls[-1].body["model"] == "small"
    assert "endpoint:NAME" in cli(f"generate topics --input hi {own}").err


def test_a_job_is_resumed_with_a_larger_budget(cli, loom, served, tmp_path):
    Path("rows.csv").write_text("id,q\n" + "".join(f"{number},a{number}\n" for number in range(9)))
    stopped = cli(f"score endpoint:big rows.csv --prompt q --key id --to {tmp_path}/out --token-budget 4")
    assert stopped.code == 13 and "larger token_budget" in stopped.err and len(served.calls) == 2
    cli(f"jobs resume {loom.jobs()[0].id} --token-budget 99").ok()
    assert len(served.calls) == 9 and "prompt_tokens" in cli("usage").ok().out.replace(" tokens", "_tokens")
