//! Encodes an SQLite database that has one table of one page. See <https://sqlite.org/fileformat.html>.

use anyhow::{Context, Result, ensure};

/// Two pages fill one page of a tmpfs.
const PAGE_SIZE: usize = 2048;
/// A longer record would need an overflow page.
const MAX_RECORD_LENGTH: usize = PAGE_SIZE - 35;
const TABLE_PAGE_NUMBER: i8 = 2;
const LEAF_TABLE_PAGE_TYPE: u8 = 13;

/// The value of one column in one row.
pub(super) enum Value<'a> {
    Null,
    Integer(i8),
    Text(&'a str),
    Blob(&'a [u8]),
}

/// Returns a database whose table `name` has `columns` and `rows`. Fails if they exceed one page.
pub(super) fn encode_database(
    name: &str,
    columns: &[String],
    rows: &[Vec<Value<'_>>],
) -> Result<Vec<u8>> {
    let statement = format!("CREATE TABLE {name} ({})", columns.join(", "));
    let schema = vec![
        Value::Text("table"),
        Value::Text(name),
        Value::Text(name),
        Value::Integer(TABLE_PAGE_NUMBER),
        Value::Text(&statement),
    ];
    let schema_page = encode_page(encode_file_header(), &[schema])?;
    Ok([schema_page, encode_page(Vec::new(), rows)?].concat())
}

fn encode_file_header() -> Vec<u8> {
    const SCHEMA_FORMAT_OFFSET: usize = 47;
    const TEXT_ENCODING_OFFSET: usize = 59;
    const UTF8: u8 = 1;
    let mut header = b"SQLite format 3\0".to_vec();
    header.extend((PAGE_SIZE as u16).to_be_bytes());
    // The write and read versions, the reserved bytes per page, and three fixed payload fractions.
    header.extend([1, 1, 0, 64, 32, 32]);
    header.resize(100, 0);
    header[SCHEMA_FORMAT_OFFSET] = 4;
    header[TEXT_ENCODING_OFFSET] = UTF8;
    header
}

/// Appends a b-tree leaf that contains `rows` to the prefix `page`.
fn encode_page(mut page: Vec<u8>, rows: &[Vec<Value<'_>>]) -> Result<Vec<u8>> {
    let overflow_message = || format!("the rows exceed the database page of {PAGE_SIZE} bytes");
    let (mut cells, mut offsets, mut offset) = (Vec::new(), Vec::new(), PAGE_SIZE);
    for (index, row) in rows.iter().enumerate() {
        let record = encode_record(row)?;
        ensure!(record.len() <= MAX_RECORD_LENGTH, overflow_message());
        let cell = [
            encode_varint(record.len()),
            encode_varint(index + 1),
            record,
        ]
        .concat();
        offset = (offset.checked_sub(cell.len())).with_context(overflow_message)?;
        offsets.extend((offset as u16).to_be_bytes());
        cells.splice(..0, cell);
    }
    page.extend([LEAF_TABLE_PAGE_TYPE, 0, 0]);
    page.extend((rows.len() as u16).to_be_bytes());
    page.extend((offset as u16).to_be_bytes());
    page.push(0);
    page.extend(offsets);
    ensure!(page.len() <= offset, overflow_message());
    page.resize(offset, 0);
    page.extend(cells);
    Ok(page)
}

fn encode_record(row: &[Value<'_>]) -> Result<Vec<u8>> {
    let (mut types, mut body) = (Vec::new(), Vec::new());
    for value in row {
        let (serial_type, bytes) = match value {
            Value::Null => (0, &[][..]),
            Value::Integer(integer) => (1, &integer.to_be_bytes()[..]),
            Value::Blob(bytes) => (12 + 2 * bytes.len(), *bytes),
            Value::Text(text) => (13 + 2 * text.len(), text.as_bytes()),
        };
        types.extend(encode_varint(serial_type));
        body.extend_from_slice(bytes);
    }
    // The header's length includes the byte that encodes it.
    let header_length = encode_varint(types.len() + 1);
    ensure!(header_length.len() == 1, "the row has too many columns");
    Ok([header_length, types, body].concat())
}

fn encode_varint(mut value: usize) -> Vec<u8> {
    let mut bytes = vec![value as u8 & 0x7F];
    while value > 0x7F {
        value >>= 7;
        bytes.insert(0, value as u8 | 0x80);
    }
    bytes
}
