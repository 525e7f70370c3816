"""previous_response_id and item_reference."""

PATH = "/v1/responses"


def test_a_stored_history_gives_the_prompt_of_the_whole_one(puppet):
    def tokens(**body):
        return puppet.post(PATH, max_output_tokens=1, **body)["usage"]["input_tokens"]

    question, then = {"role": "user", "content": "Light it."}, {"role": "user", "content": "More."}
    first = puppet.post(PATH, input="Light it.", instructions="Be brief.", **puppet.says("answer"))
    whole = tokens(input=[question, *first["output"], then])
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    assert tokens(input=[question, *references, then]) == whole
    assert tokens(input="More.", previous_response_id=first["id"]) == whole

    second = puppet.post(
        PATH, input="More.", previous_response_id=first["id"], **puppet.says("answer")
    )
    assert (second["store"], second["previous_response_id"]) == (True, first["id"])
    assert puppet.http.delete(f"{PATH}/{first['id']}").json()["deleted"]
    longer = tokens(input=[question, *first["output"], then, *second["output"], then])
    assert tokens(input="More.", previous_response_id=second["id"]) == longer
    assert puppet.http.get(f"{PATH}/{first['id']}").status_code == 404


def test_only_its_own_key_finds_a_response_and_only_if_it_was_stored(start_puppet):
    puppet = start_puppet("--api-key", "one,two")
    puppet.http.headers["x-api-key"] = "one"
    kept = puppet.post(PATH, input="a", **puppet.says("answer"))
    unkept = puppet.post(PATH, input="a", store=False, **puppet.says("answer"))
    assert puppet.http.get(f"{PATH}/{kept['id']}").json()["output"] == kept["output"]
    error = puppet.post(PATH, 400, input="b", previous_response_id=unkept["id"])["error"]
    assert error["code"] == "previous_response_not_found"

    puppet.http.headers["x-api-key"] = "two"
    puppet.post(PATH, 400, input="b", previous_response_id=kept["id"])
    puppet.post(PATH, 404, input=[{"type": "item_reference", "id": kept["output"][0]["id"]}])
    assert puppet.http.delete(f"{PATH}/{kept['id']}").status_code == 404
