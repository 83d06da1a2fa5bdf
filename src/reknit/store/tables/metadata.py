"""The one MetaData that every table belongs to."""

from sqlalchemy import BigInteger, Integer, MetaData

metadata = MetaData()
Serial = BigInteger().with_variant(Integer, "sqlite")  # SQLite numbers only a key of the type INTEGER
