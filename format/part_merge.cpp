#include "format/part_merge.hpp"

#include "base/failure.hpp"
#include "format/box.hpp"
#include "format/manifest.hpp"

namespace dscheckpoint::format {
namespace {

bool box_holds(const Box& outer, const Box& inner) {
  for (std::size_t axis = 0; axis < outer.shape.size(); ++axis) {
    if (inner.start[axis] < outer.start[axis] ||
        inner.start[axis] + inner.shape[axis] > outer.start[axis] + outer.shape[axis]) {
      return false;
    }
  }
  return true;
}

[[noreturn]] void refuse_replica(const TensorInfo& tensor, const std::string& cause) {
  throw Error(
      Fault{.kind = ErrorKind::usage,
            .cause = text("tensor {} is given as replicated, but {}", quote(tensor.name), cause),
            .tensors = {tensor.name},
            .advice = "Make it the same on all ranks, or keep each rank's (in Python, with "
                      "PerRank or Sharded)"});
}

} // namespace

std::size_t PartMerger::place_of(std::uint32_t rank, const TensorInfo& tensor) {
  const auto [found, is_new] = places_.try_emplace(tensor.name, manifest_.tensors.size());
  if (is_new) {
    manifest_.tensors.push_back({tensor.name, tensor.dtype, tensor.shape});
    records_.push_back({.first_rank = rank});
  }
  const TensorInfo& known = manifest_.tensors[found->second];
  if (known.dtype != tensor.dtype || known.shape != tensor.shape) {
    refuse("tensor {} is {} {} on rank {}, and {} {} on rank {}", quote(tensor.name),
           to_string(known.dtype), shape_text(known.shape), records_[found->second].first_rank,
           to_string(tensor.dtype), shape_text(tensor.shape), rank);
  }
  return found->second;
}

PartMerger::Replicas& PartMerger::add_claim(std::uint32_t rank, std::size_t place,
                                            const Claim& claim) {
  const auto [found, is_new] =
      records_[place].replicas.try_emplace({claim.box.start, claim.box.shape});
  Replicas& replicas = found->second;
  if (is_new) replicas = {claim.digest, rank, claim.holders};
  if (replicas.digest != claim.digest) {
    refuse_replica(manifest_.tensors[place],
                   text("its bytes differ between rank {} and rank {}", replicas.first_rank, rank));
  }
  ++replicas.seen;
  return replicas;
}

void PartMerger::add_pieces(TensorInfo& tensor, std::size_t place, const Claimed& claimed) {
  for (Piece& piece : tensor.pieces) {
    if (piece.data.empty()) continue;
    if (!piece.box) piece.box = whole_box(tensor.shape);
    const auto claim = std::ranges::find_if(
        claimed, [&](const auto& each) { return box_holds(*each.first, *piece.box); });
    // Several sets of holders, unknown to each other, have written the same bytes.
    if (claim != claimed.end() &&
        !claim->second->stored.emplace(piece.box->start, piece.box->shape).second) {
      continue;
    }
    manifest_.tensors[place].pieces.push_back(std::move(piece));
  }
}

void PartMerger::add_alias(std::size_t place, std::size_t target) {
  TensorInfo& tensor = manifest_.tensors[place];
  if (tensor.alias_of.value_or(target) != target) {
    refuse("tensor {} is tied to different tensors on different ranks", quote(tensor.name));
  }
  tensor.alias_of = target;
}

void PartMerger::add(std::uint32_t rank, Part part) {
  Manifest& own = part.manifest;
  if (manifest_.id.empty()) {
    manifest_ = {.id = own.id, .created = own.created, .writer = own.writer, .run = own.run};
  }
  if (own.id != manifest_.id) refuse("the part of rank {} belongs to another save", rank);
  for (const auto& [key, value] : own.metadata) {
    if (manifest_.metadata.try_emplace(key, value).first->second != value) {
      refuse("the metadata {} differs between rank {} and an earlier rank", quote(key), rank);
    }
  }
  state_.add(rank, own.state);

  const auto renumber = [first = manifest_.shards.size()](std::vector<Extent>& extents) {
    for (Extent& extent : extents) extent.shard += first;
  };
  for (ShardInfo& shard : own.shards) manifest_.shards.push_back(std::move(shard));
  std::vector<std::size_t> places;
  for (const TensorInfo& tensor : own.tensors) places.push_back(place_of(rank, tensor));
  std::vector<Claimed> claimed(own.tensors.size());
  for (const Claim& claim : part.claims) {
    claimed[claim.tensor].emplace_back(&claim.box, &add_claim(rank, places[claim.tensor], claim));
  }
  for (std::size_t i = 0; i < own.tensors.size(); ++i) {
    TensorInfo& tensor = own.tensors[i];
    for (Piece& piece : tensor.pieces) renumber(piece.data);
    add_pieces(tensor, places[i], claimed[i]);
    if (tensor.alias_of) add_alias(places[i], places[*tensor.alias_of]);
  }
  for (FileInfo& file : own.files) {
    renumber(file.data);
    for (std::size_t& tensor : file.tensors) tensor = places[tensor];
    manifest_.files.push_back(std::move(file));
  }
  directories_.insert(own.directories.begin(), own.directories.end());
}

void PartMerger::finish_tensor(std::size_t place) {
  TensorInfo& tensor = manifest_.tensors[place];
  const std::map<BoxKey, Replicas>& replicated = records_[place].replicas;
  // A rank whose piece is empty cannot see a tie, and need not.
  if (tensor.alias_of && !(tensor.pieces.empty() && replicated.empty())) {
    refuse("tensor {} is tied to {} on some ranks only", quote(tensor.name),
           quote(manifest_.tensors[*tensor.alias_of].name));
  }
  for (const auto& [box, replicas] : replicated) {
    if (replicas.seen >= replicas.holders) continue;
    refuse_replica(tensor, text("only {} of {} ranks hold it, rank {} among them", replicas.seen,
                                replicas.holders, replicas.first_rank));
  }
  if (tensor.alias_of) return;
  if (byte_size(tensor.dtype, tensor.shape) == 0) tensor.pieces.assign(1, {});
  if (tensor.pieces.size() == 1 && tensor.pieces.front().box == whole_box(tensor.shape)) {
    tensor.pieces.front().box.reset();
  }
}

Manifest PartMerger::finish() {
  for (std::size_t place = 0; place < manifest_.tensors.size(); ++place) finish_tensor(place);
  manifest_.directories.assign(directories_.begin(), directories_.end());
  manifest_.state = state_.merged();
  check_limit("the shard count", manifest_.shards.size(), limits::max_shards);
  amending([&] { check_contents(manifest_); },
           [](Fault& fault) { fault.cause = "with the parts of all ranks, " + fault.cause; });
  check_extents(manifest_);
  return std::move(manifest_);
}

} // namespace dscheckpoint::format
