import asyncio

from gatepost.auth import JWTVerifier
from gatepost.demo.notes import create_server
from tests.support import URL, RawClient, get_text, serve_with_client


async def test_demo_isolates_notes_of_concurrent_users(issuer, tmp_path, revision):
    async with serve_with_client(
        create_server(tmp_path / "notes.db", JWTVerifier(issuer.url), URL), revision
    ) as client:
        ada, grace, reader = (
            RawClient(
                client.http, client.url, revision, issuer.mint(name, audience=URL, scopes=f"notes:read {write_scope}")
            )
            for name, write_scope in [("ada", "notes:write"), ("grace", "notes:write"), ("ada", "")]
        )
        texts = {ada: "'); DROP TABLE notes; --", grace: "grace's"}
        add_results = await asyncio.gather(*(user.call("add_note", text=texts[user]) for user in [ada, grace] * 10))
        ada_note_id = add_results[0]["structuredContent"]["id"]
        for user, text in texts.items():
            assert [note["text"] for note in (await user.call("list_notes"))["structuredContent"]["result"]] == [
                text
            ] * 10
        assert get_text(await grace.call("delete_note", id=ada_note_id)) == f"You have no note {ada_note_id}"
        assert "error" in await grace.get_reply("resources/read", {"uri": f"notes://{ada_note_id}"})
        assert (
            await reader.post("tools/call", {"name": "delete_note", "arguments": {"id": ada_note_id}})
        ).status_code == 403
        assert not (await ada.call("delete_note", id=ada_note_id))["isError"]
        assert len((await reader.call("list_notes"))["structuredContent"]["result"]) == 9
