//! Proposals as TOML.

use jiff::civil::Date;
use toml_edit::{Array, ArrayOfTables, DocumentMut, InlineTable, Item, Table, Value, value};

use super::Learned;
use crate::text::printable;

impl Learned {
    /// `contract` with the proposals added, and all its comments and layout kept.
    pub fn add_to(&self, contract: &str, expires: Date) -> Result<String, String> {
        let mut document: DocumentMut =
            contract.parse().map_err(|error| format!("only a contract in TOML can be added to: {error}"))?;
        let key_of = |document: &DocumentMut, name: &str| {
            document.iter().map(|(key, _)| key).find(|key| key.eq_ignore_ascii_case(name)).unwrap_or(name).to_owned()
        };
        for (&port, peers) in &self.listen {
            let mut entry = InlineTable::from_iter([("port", i64::from(port))]);
            entry.extend(
                (!peers.is_empty()).then(|| ("from", peers.iter().map(ToString::to_string).collect::<Value>())),
            );
            let key = key_of(&document, "listen");
            append(document.entry(&key).or_insert(value(Array::new())), entry.into_table());
        }
        // A comment at the end of the file belongs to what stands above it.
        let mut trailing = if self.grants.is_empty() {
            String::new()
        } else {
            document.trailing().as_str().unwrap_or_default().to_owned()
        };
        if !trailing.is_empty() {
            document.set_trailing("");
        }
        for grant in &self.grants {
            let mut table = Table::new();
            let processes: Vec<_> = grant.processes.iter().map(|process| printable(process)).collect();
            let comment =
                if processes.is_empty() { String::new() } else { format!("# Used by {}.\n", processes.join(", ")) };
            table.decor_mut().set_prefix(format!("{}\n{comment}", std::mem::take(&mut trailing)));
            table["destination"] = value(&grant.destination);
            table.extend(grant.methods.as_ref().map(|methods| ("methods", methods.iter().collect::<Value>())));
            table.extend(
                (!grant.private.is_empty())
                    .then(|| ("private", grant.private.iter().map(ToString::to_string).collect::<Value>())),
            );
            table["expires_at"] =
                value(expires.to_string().parse::<toml_edit::Datetime>().map_err(|error| error.to_string())?);
            table.extend([("requested_by", ""), ("justification", "")]);
            let key = key_of(&document, "allow");
            append(document.entry(&key).or_insert(ArrayOfTables::new().into()), table);
        }
        let text = document.to_string();
        Ok(if contract.contains("\r\n") { text.replace("\r\n", "\n").replace('\n', "\r\n") } else { text })
    }

    /// A whole contract if `agent` is given, else only the additions.
    pub fn to_toml(&self, agent: Option<&str>, expires: Date) -> Result<String, String> {
        let head = agent.map(|agent| format!("agent = {}\n", Value::from(agent))).unwrap_or_default();
        let notes: String = self.left_out.iter().map(|note| format!("# Left out: {}\n", printable(note))).collect();
        Ok([self.add_to(&head, expires)?.trim_start(), &notes]
            .into_iter()
            .filter(|part| !part.is_empty())
            .collect::<Vec<_>>()
            .join("\n"))
    }
}

/// Adds to a list in whichever way the file writes it.
fn append(list: &mut Item, table: Table) {
    match std::mem::take(list) {
        Item::ArrayOfTables(mut tables) => {
            tables.push(table);
            *list = tables.into();
        }
        Item::Table(lone) => *list = ArrayOfTables::from_iter([lone, table]).into(),
        other => {
            let mut items = match other.into_value() {
                Ok(Value::Array(items)) => items,
                lone => lone.into_iter().collect(),
            };
            items.push(table.into_inline_table());
            *list = value(items);
        }
    }
}
