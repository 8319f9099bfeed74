from sparkloom.transport import fetching, spark


def test_a_large_result_comes_in_small_pieces_in_order_from_one_run(loom, monkeypatch):
    monkeypatch.setattr(spark, "DRIVER_BYTES", 10_000)
    monkeypatch.setattr(fetching, "_MOST_READS", 3)
    # The long rows are all in one place.
    columns = "id, repeat('x', if(id < 64, 400, 1)) AS ID_, array(1f, 2f) AS `a.b`, NULL AS block"
    drawn = "(SELECT id FROM range(0, 300, 1, 3) ORDER BY id DESC)"
    query = f"SELECT {columns}, now() AS run FROM {drawn}"
    pieces = list(fetching.batches(loom.spark.sql(query)))
    rows = [row for piece in pieces for row in piece.to_pylist()]
    assert [row["id"] for row in rows] == list(range(299, -1, -1)) and len({row["run"] for row in rows}) == 1
    assert list(rows[0].items())[:4] == [("id", 299), ("ID_", "x"), ("a.b", [1, 2]), ("block", None)]
    assert len(pieces) > 3 and max(piece.nbytes for piece in pieces) <= 10_000
