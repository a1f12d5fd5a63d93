#include "checkpoint/save/planning.hpp"

#include "aio/per_process.hpp"
#include "base/failure.hpp"
#include "format/box.hpp"
#include "format/checksum.hpp"
#include "format/json.hpp"
#include "format/plan_merge.hpp"
#include "format/tiling.hpp"

#include <list>

namespace dscheckpoint::checkpoint {
namespace {

enum class Detail : std::uint64_t { sums, layout, claims }; // each includes the ones before

struct Question {
  Detail detail = Detail::sums;
  // Set in the first question, which also asks for the metadata, the folders and the state. It is
  // the checksum of rank 0's state, and a rank with the same state leaves its own out.
  std::string state;

  [[nodiscard]] std::string encode() const {
    json::Writer out;
    out.begin_object().key("detail").whole(static_cast<std::uint64_t>(detail));
    return out.key("state").string(state).end_object().take();
  }

  static Question decode(const std::string& body) {
    const json::Document document(body);
    return {static_cast<Detail>(document.root().at("detail").whole()),
            std::string(document.root().at("state").string())};
  }
};

std::string state_checksum(const Manifest& manifest) {
  return format::to_hex(format::checksum(bytes_of(manifest.state)));
}

// Collects names and lists of numbers for one checksum. Each is preceded by its length.
class Fingerprint {
public:
  Fingerprint& add(std::span<const std::byte> bytes) {
    const std::array<std::uint64_t, 1> size{bytes.size()};
    for (const auto part : {std::span<const std::byte>(std::as_bytes(std::span(size))), bytes}) {
      source_.insert(source_.end(), part.begin(), part.end());
    }
    return *this;
  }
  Fingerprint& add(const Shape& numbers) { return add(std::as_bytes(std::span(numbers))); }
  Fingerprint& add(const Box& box) { return add(box.start).add(box.shape); }
  [[nodiscard]] Checksum checksum() const { return format::checksum(source_); }

private:
  std::vector<std::byte> source_;
};

format::PlanTotals totals_of(const Intent& intent) {
  Fingerprint layout;
  layout.add(Shape{intent.call.rank, intent.call.size});
  for (const TensorInfo& tensor : intent.manifest.tensors) {
    layout.add(bytes_of(tensor.name)).add(tensor.shape);
    layout.add(Shape{static_cast<std::uint64_t>(tensor.dtype), tensor.pieces.size(),
                     tensor.alias_of.value_or(SIZE_MAX)});
    for (const Piece& piece : tensor.pieces) layout.add(piece.box.value_or(Box{}));
  }
  const std::vector<Holdings::Replicated>& replicas = intent.holdings.replicas;
  format::PlanTotals totals{layout.checksum(), {}, replicas.size(), intent.size};
  for (const auto& [claim, index] : replicas) {
    const Checksum term = Fingerprint()
                              .add(bytes_of(intent.manifest.tensors[claim.tensor].name))
                              .add(claim.box)
                              .add(Shape{claim.holders, claim.digest.high, claim.digest.low})
                              .checksum();
    // The first holder takes away what all the others add, if they have the same term.
    const std::uint64_t weight = index == 0 ? std::uint64_t{1} - claim.holders : 1;
    totals.add({.replicas = {weight * term.high, weight * term.low}});
  }
  return totals;
}

void add_layout(format::PlanPart& part, const Intent& intent, bool with_claims) {
  const std::uint32_t rank = intent.call.rank;
  const std::vector<TensorInfo>& tensors = intent.manifest.tensors;
  std::vector<std::vector<std::size_t>> claims_of(tensors.size());
  for (const Holdings::Replicated& replica : intent.holdings.replicas) {
    if (!with_claims) break;
    claims_of[replica.claim.tensor].push_back(part.claims.size());
    part.claims.emplace_back(replica.claim).first_rank = rank;
  }
  part.first_ranks.assign(tensors.size(), rank);
  std::vector<Tiling>& tilings = part.manifest.index.tilings;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorInfo& tensor = tensors[i];
    part.manifest.tensors.push_back({tensor.name, tensor.dtype, tensor.shape, {}, tensor.alias_of});
    if (tensor.alias_of) continue;
    part.manifest.tensors.back().tiling = tilings.size();
    Tiling& unclaimed = tilings.emplace_back();
    for (const Piece& piece : tensor.pieces) {
      const Box box = piece.box ? *piece.box : format::whole_box(tensor.shape);
      Tiling* owner = &unclaimed;
      for (const std::size_t claim : claims_of[i]) {
        if (format::holds(part.claims[claim].box, box)) owner = &part.claims[claim].written;
      }
      owner->push_back({box, rank});
    }
  }
}

// Merges this rank's answer with those of the ranks below it.
format::PlanPart answer(Coordinator& coordinator, const Intent& intent,
                        const format::PlanTotals& totals, const Question& question) {
  const std::uint32_t rank = intent.call.rank;
  format::PlanPart own{.totals = totals, .state_rank = rank};
  if (!question.state.empty()) {
    own.manifest.metadata = intent.manifest.metadata;
    own.manifest.directories = intent.manifest.directories;
    if (rank == 0 || state_checksum(intent.manifest) != question.state) {
      own.manifest.state = intent.manifest.state;
    }
  }
  if (question.detail != Detail::sums) add_layout(own, intent, question.detail == Detail::claims);
  format::PlanMerger merger;
  merger.add(rank, std::move(own));
  coordinator.gather([&](const format::Note& note) {
    merger.add(note.rank, format::decode_plan_part(note.body));
  });
  return merger.take(rank == 0);
}

// A layout whose pieces are proven to tile its tensors.
struct Layout {
  Checksum own; // rank 0's term of the sum
  Checksum sum;
  Manifest manifest; // the tensors and their tilings
  // The proof needed the claims, as when several sets of holders write the same piece. Such a
  // layout is planned anew each time, since the sum does not compare one set with another.
  bool has_twins = false;
};

// The layouts that this process has planned last. A job may take turns with a few.
class RecentLayouts {
public:
  std::shared_ptr<const Layout> find(Checksum Layout::*key, const Checksum& wanted) {
    const std::lock_guard lock(mutex_);
    const auto found =
        std::ranges::find_if(layouts_, [&](const auto& each) { return (*each).*key == wanted; });
    return found == layouts_.end() ? nullptr : *found;
  }

  void add(const std::shared_ptr<const Layout>& layout) {
    constexpr std::size_t most_layouts = 4;
    const std::lock_guard lock(mutex_);
    std::erase_if(layouts_, [&](const auto& each) { return each->sum == layout->sum; });
    layouts_.push_front(layout);
    if (layouts_.size() > most_layouts) layouts_.pop_back();
  }

private:
  std::mutex mutex_;
  std::list<std::shared_ptr<const Layout>> layouts_; // the latest first
};

// Counts the pieces of the tensors that have several.
std::uint64_t count_divided_pieces(const Manifest& manifest) {
  std::vector<std::uint64_t> counts;
  for (const Tiling& tiling : manifest.index.tilings) counts.push_back(format::cell_count(tiling));
  std::uint64_t total = 0;
  for (const TensorInfo& tensor : manifest.tensors) {
    if (tensor.tiling && counts[*tensor.tiling] > 1) total += counts[*tensor.tiling];
  }
  return total;
}

class Planner {
public:
  Planner(Coordinator& coordinator, const Intent& intent)
      : coordinator_(coordinator), intent_(intent), own_(totals_of(intent)) {}

  // Returns the first answers without their tensors, and the layout.
  std::pair<format::PlanPart, std::shared_ptr<const Layout>> run() {
    const std::shared_ptr<const Layout> guess = recent_.find(&Layout::own, own_.layouts);
    const Detail first = !guess ? Detail::layout : guess->has_twins ? Detail::claims : Detail::sums;
    format::PlanPart answers = ask({first, state_checksum(intent_.manifest)});
    Manifest tensors{.tensors = std::exchange(answers.manifest.tensors, {}),
                     .index = std::exchange(answers.manifest.index, {})};
    const std::shared_ptr<const Layout> layout = settle(answers.totals, first, std::move(tensors));
    recent_.add(layout);
    return {std::move(answers), layout};
  }

private:
  format::PlanPart ask(const Question& question) {
    coordinator_.ask(question.encode());
    return answer(coordinator_, intent_, own_, question);
  }

  // `tensors` are what the ranks have answered to a question for `detail`.
  std::shared_ptr<const Layout> settle(const format::PlanTotals& totals, Detail detail,
                                       Manifest tensors) {
    const auto with_more = [&](Detail more) { return settle(totals, more, ask({more}).manifest); };
    if (detail != Detail::claims && totals.replicas != Checksum{}) return with_more(Detail::claims);
    if (detail == Detail::sums) {
      const std::shared_ptr<const Layout> known = recent_.find(&Layout::sum, totals.layouts);
      return known && !known->has_twins ? known : with_more(Detail::layout);
    }
    try {
      format::check_plan(tensors, intent_.call.size);
    } catch (const Error&) {
      if (detail == Detail::claims || totals.claim_count == 0) throw;
      return with_more(Detail::claims);
    }
    return std::make_shared<Layout>(
        Layout{own_.layouts, totals.layouts, std::move(tensors), detail == Detail::claims});
  }

  Coordinator& coordinator_;
  const Intent& intent_;
  format::PlanTotals own_;
  RecentLayouts& recent_ = aio::per_process<RecentLayouts>();
};

// Leaves a tiling only to the tensors that have several pieces, or to none.
void choose_tilings(Manifest& manifest, bool is_indexed) {
  std::vector<Tiling> all = std::exchange(manifest.index.tilings, {});
  std::vector<std::optional<std::size_t>> kept(all.size());
  for (std::size_t i = 0; is_indexed && i < all.size(); ++i) {
    if (format::cell_count(all[i]) < 2) continue;
    kept[i] = manifest.index.tilings.size();
    manifest.index.tilings.push_back(std::move(all[i]));
  }
  for (TensorInfo& tensor : manifest.tensors) {
    if (tensor.tiling) tensor.tiling = kept[*tensor.tiling];
  }
}

} // namespace

Plan lead_planning(Coordinator& coordinator, const Intent& intent,
                   std::uint64_t most_listed_pieces) {
  auto [answers, layout] = Planner(coordinator, intent).run();
  Plan plan{std::move(answers.manifest), layout->has_twins};
  plan.manifest.tensors = layout->manifest.tensors;
  plan.manifest.index = layout->manifest.index;
  const bool is_indexed = count_divided_pieces(plan.manifest) > most_listed_pieces;
  format::ManifestSize size = answers.totals.size;
  size.add_notes(plan.manifest);
  size.add_tensors(plan.manifest, is_indexed);
  size.check();
  choose_tilings(plan.manifest, is_indexed);
  return plan;
}

void follow_planning(Coordinator& coordinator, const Intent& intent) {
  const format::PlanTotals totals = totals_of(intent);
  std::optional<std::string> body = coordinator.await_question();
  if (!body) refuse("rank 0 is not saving, as this rank is");
  for (; body; body = coordinator.await_question()) {
    const Question question = Question::decode(*body);
    coordinator.report(format::encode_plan_part(answer(coordinator, intent, totals, question)), {});
  }
}

} // namespace dscheckpoint::checkpoint
