#include "format/parts.hpp"

#include "format/box.hpp"
#include "format/checksum.hpp"
#include "format/index_json.hpp"
#include "format/manifest.hpp"
#include "format/manifest_values.hpp"
#include "format/names.hpp"
#include "format/notes.hpp"
#include "format/tiling.hpp"

#include <array>

namespace dscheckpoint::format {
namespace {

// The numbers of PlanTotals, in the order in which they are sent.
template <class Totals> auto numbers_of(Totals& totals) {
  return std::array{&totals.layouts.high, &totals.layouts.low, &totals.replicas.high,
                    &totals.replicas.low, &totals.claim_count, &totals.size.values,
                    &totals.size.bytes,   &totals.size.shards, &totals.size.files};
}

void write_claim(json::Writer& out, const Claim& claim) {
  out.begin_array().whole(claim.tensor).wholes(claim.box.start).wholes(claim.box.shape);
  out.whole(claim.holders).string(to_hex(claim.digest)).whole(claim.first_rank).whole(claim.seen);
  write_tiling(out, claim.written);
  out.end_array();
}

Claim read_claim(const json::Value& entry, const Manifest& manifest) {
  const std::vector<json::Value> fields = entry.elements();
  if (fields.size() != 8) malformed("a claim must have eight fields");
  const std::optional<Checksum> digest = from_hex(fields[4].string());
  if (!digest || fields[0].whole() >= manifest.tensors.size()) malformed("a claim is impossible");
  Claim claim{fields[0].whole(),      {read_shape(fields[1]), read_shape(fields[2])},
              small_whole(fields[3]), *digest,
              small_whole(fields[5]), small_whole(fields[6]),
              read_tiling(fields[7])};
  const Shape& shape = manifest.tensors[claim.tensor].shape;
  amending(
      [&] {
        check_box(claim.box, shape);
        for (const Grid& grid : claim.written) check_grid(grid, shape, limits::max_group_size);
      },
      [](Fault& fault) { fault.kind = ErrorKind::damaged; });
  return claim;
}

} // namespace

void PlanTotals::add(const PlanTotals& other) {
  const auto own = numbers_of(*this);
  const auto theirs = numbers_of(other);
  for (std::size_t i = 0; i < own.size(); ++i) *own[i] += *theirs[i];
}

std::string encode_plan_part(PlanPart part) {
  json::Writer out;
  out.begin_object().key("totals").begin_array();
  for (const std::uint64_t* number : numbers_of(part.totals)) out.whole(*number);
  out.end_array().key("state_rank").whole(part.state_rank);
  out.key("first_ranks").wholes(part.first_ranks).key("claims").begin_array();
  for (const Claim& claim : part.claims) write_claim(out, claim);
  part.manifest.id.assign(id_digits, '0'); // the ranks learn the save's ID later
  return out.end_array().end_object().take() + '\n' + encode_manifest(part.manifest);
}

PlanPart decode_plan_part(std::string_view source) {
  const json::Document document(take_line(source));
  const json::Value head = document.root();
  PlanPart part{.manifest = decode_manifest(source, Coverage::part),
                .state_rank = small_whole(head.at("state_rank"))};
  const Shape totals = read_shape(head.at("totals"));
  const auto numbers = numbers_of(part.totals);
  for (const json::Value& rank : head.at("first_ranks").elements()) {
    part.first_ranks.push_back(rank.whole());
  }
  if (totals.size() != numbers.size() || part.first_ranks.size() != part.manifest.tensors.size()) {
    malformed("a list has the wrong length");
  }
  for (std::size_t i = 0; i < numbers.size(); ++i) *numbers[i] = totals[i];
  for (const json::Value& entry : head.at("claims").elements()) {
    part.claims.push_back(read_claim(entry, part.manifest));
  }
  return part;
}

std::string encode_part(const Part& part) {
  return text("{}\n{}", part.reused_bytes, encode_manifest(part.manifest));
}

Part decode_part(std::string_view source) {
  const std::uint64_t reused_bytes = json::Document(take_line(source)).root().whole();
  return {decode_manifest(source, Coverage::part), reused_bytes};
}

} // namespace dscheckpoint::format
