"""Uses SQLAlchemy's ORM with the kit's URL. Exits with 0 if it works."""

import os

from sqlalchemy import create_engine, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column


class Base(DeclarativeBase):  # type: ignore[misc]
    pass


class Item(Base):
    __tablename__ = "items"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


engine = create_engine(os.environ["DATABASE_URL"])
Base.metadata.create_all(engine)
with Session(engine) as session:
    session.add_all([Item(name="first"), Item(name="second")])
    session.commit()

    session.add(Item(name=os.environ["PGPASSWORD"]))
    try:
        session.commit()
    except DBAPIError as error:
        assert "placeholder was found in a parameter" in str(error), error
        session.rollback()
    else:
        raise AssertionError("the placeholder was accepted")

    assert session.scalars(select(Item.name).order_by(Item.id)).all() == ["first", "second"]
