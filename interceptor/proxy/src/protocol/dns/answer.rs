//! Builds the response to one DNS query.

use hickory_proto::op::{Edns, Message, MessageType, Metadata, OpCode, Query, ResponseCode};
use hickory_proto::rr::{DNSClass, RData, Record, RecordType};

use crate::base::host::Host;
use crate::sandbox::{REFUSED_ADDRESS, Resolution};

const TTL_SECONDS: u32 = 60;

/// Holds the longest name and the EDNS options that resolvers send.
pub(super) const MAX_QUERY_BYTES: usize = 1024;

/// The result of [`answer_query`].
pub(super) enum Answer {
    /// The encoded response.
    Complete(Vec<u8>),
    Pending(Box<PendingAnswer>),
}

/// A response that lacks the records of `host` from the host's name server.
pub(super) struct PendingAnswer {
    pub host: Host,
    pub record_type: RecordType,
    reply: Message,
    max_datagram_bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transport {
    Udp,
    Tcp,
}

impl PendingAnswer {
    /// Returns the encoded response with `records`, or with SERVFAIL for `None`.
    pub fn complete(mut self, records: Option<&[RData]>, transport: Transport) -> Option<Vec<u8>> {
        let reply = &mut self.reply;
        let Some(records) = records else {
            reply.metadata.response_code = ResponseCode::ServFail;
            return reply.to_vec().ok();
        };
        let name = &reply.queries[0].name;
        let to_record = |data: &RData| Record::from_rdata(name.clone(), TTL_SECONDS, data.clone());
        reply.answers = records.iter().map(to_record).collect();
        let bytes = reply.to_vec().ok()?;
        if transport == Transport::Tcp || bytes.len() <= self.max_datagram_bytes {
            return Some(bytes);
        }
        reply.answers.clear();
        reply.metadata.truncation = true;
        reply.to_vec().ok()
    }
}

/// Returns the answer to `query`, or `None` if it isn't one. `resolve_host` decides each question.
pub(super) fn answer_query(
    query: &[u8],
    resolve_host: impl Fn(&Host, RecordType) -> Resolution,
) -> Option<Answer> {
    let request = Message::from_vec(query).ok()?;
    if request.metadata.message_type != MessageType::Query {
        return None;
    }
    let mut reply = Message::response(request.metadata.id, request.metadata.op_code);
    reply.metadata = Metadata::response_from_request(&request.metadata);
    // Without these, resolvers take an empty answer for a referral and try their next server.
    reply.metadata.authoritative = true;
    reply.metadata.recursion_available = true;
    if request.edns.is_some() {
        reply
            .edns
            .insert(Edns::new())
            .set_max_payload(MAX_QUERY_BYTES as u16);
    }
    let (OpCode::Query, [question]) = (request.metadata.op_code, &request.queries[..]) else {
        reply.metadata.response_code = match request.metadata.op_code {
            OpCode::Query => ResponseCode::FormErr,
            _ => ResponseCode::NotImp,
        };
        return reply.to_vec().ok().map(Answer::Complete);
    };
    reply.add_query(question.clone());
    let (record_type, is_internet) = (question.query_type, question.query_class == DNSClass::IN);
    match parse_host(question).map(|host| (resolve_host(&host, record_type), host)) {
        None | Some((Resolution::NxDomain, _)) => {
            reply.metadata.response_code = ResponseCode::NXDomain;
        }
        Some((Resolution::Address(address), _)) if is_internet && record_type == RecordType::A => {
            // The policy may allow a refused name at any moment.
            let ttl = if address == REFUSED_ADDRESS {
                0
            } else {
                TTL_SECONDS
            };
            let data = RData::A(address.into());
            (reply.answers).push(Record::from_rdata(question.name.clone(), ttl, data));
        }
        Some((Resolution::Upstream, host)) if is_internet => {
            return Some(Answer::Pending(Box::new(PendingAnswer {
                host,
                record_type,
                reply,
                max_datagram_bytes: usize::from(request.max_payload()).min(MAX_QUERY_BYTES),
            })));
        }
        // Other types get an empty answer, since NXDOMAIN would deny the name's address too.
        Some(_) => {}
    }
    reply.to_vec().ok().map(Answer::Complete)
}

/// Reverse lookups are routine and name no host, so they aren't logged as refusals.
fn parse_host(question: &Query) -> Option<Host> {
    if question.query_type == RecordType::PTR && question.name.parse_arpa_name().is_ok() {
        return None;
    }
    let name = question.name.to_ascii();
    let host: Host = name.trim_end_matches('.').parse().ok()?;
    host.ip().is_none().then_some(host)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use hickory_proto::rr::Name;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 7);

    fn answer_for_one_name(query: &[u8]) -> Option<Vec<u8>> {
        let answer = answer_query(query, |name, _| match name.as_str() {
            "my_org.example.com" => Resolution::Address(ADDRESS),
            _ => Resolution::NxDomain,
        });
        match answer? {
            Answer::Complete(reply) => Some(reply),
            Answer::Pending(_) => panic!("no name has upstream records"),
        }
    }

    fn create_query(labels: &[&str], kind: RecordType) -> Message {
        let name = Name::from_labels(labels.iter().map(|label| label.as_bytes())).unwrap();
        let mut message = Message::query();
        message.add_query(Query::query(name, kind));
        message
    }

    fn send_query(query: &Message) -> Message {
        let reply = answer_for_one_name(&query.to_vec().unwrap()).unwrap();
        let reply = Message::from_vec(&reply).unwrap();
        assert_eq!(reply.metadata.id, query.metadata.id);
        reply
    }

    #[test]
    fn permitted_name_resolves_in_any_case() {
        let reply = send_query(&create_query(&["My_Org", "eXample", "com"], RecordType::A));
        assert_eq!(reply.queries[0].name.to_ascii(), "My_Org.eXample.com.");
        assert_eq!(reply.answers[0].data, RData::A(ADDRESS.into()));
    }

    #[test]
    fn other_record_types_are_empty() {
        for kind in [RecordType::AAAA, RecordType::TXT, RecordType::HTTPS] {
            let reply = send_query(&create_query(&["my_org", "example", "com"], kind));
            assert_eq!(reply.metadata.response_code, ResponseCode::NoError);
            assert!(reply.answers.is_empty());
        }
    }

    #[test]
    fn other_names_are_nxdomain() {
        let names: [&[&str]; 4] = [
            &["example", "com"],
            &["data", "my_org", "example", "com"],
            &["my_org.example", "com"],
            &[],
        ];
        for labels in names {
            let reply = send_query(&create_query(labels, RecordType::A));
            assert_eq!(reply.metadata.response_code, ResponseCode::NXDomain);
        }
    }

    #[test]
    fn two_questions_are_a_format_error() {
        let mut twice = create_query(&["my_org", "example", "com"], RecordType::A);
        twice.add_query(twice.queries[0].clone());
        let reply = send_query(&twice);
        assert_eq!(reply.metadata.response_code, ResponseCode::FormErr);
        assert_eq!(answer_for_one_name(&reply.to_vec().unwrap()), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(53), ..ProptestConfig::default() })]

        #[test]
        fn response_to_mutated_query_fits_a_datagram(
            mutations in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
        ) {
            let mut bytes = create_query(&["my_org", "example", "com"], RecordType::A).to_vec().unwrap();
            for (index, byte) in mutations {
                *index.get_mut(&mut bytes) = byte;
            }
            if let Some(reply) = answer_for_one_name(&bytes) {
                prop_assert!(reply.len() <= 512);
                prop_assert_eq!(&reply[..2], &bytes[..2]);
            }
        }
    }
}
