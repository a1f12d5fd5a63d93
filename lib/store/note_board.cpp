#include "store/note_board.hpp"

#include "base/text.hpp"

namespace dscheckpoint::store {
namespace {

constexpr std::uint64_t tree_width = 32;

// In base 32, a rank's parent has the lowest digit that is not zero cleared. Returns that digit's
// place value, which is also the most ranks that the rank and those below it can be.
std::uint64_t span_of(std::uint32_t rank) {
  std::uint64_t span = 1;
  while (span <= UINT32_MAX && rank % (span * tree_width) == 0) span *= tree_width;
  return span;
}

} // namespace

std::uint32_t Call::parent() const {
  return static_cast<std::uint32_t>(rank - rank % (span_of(rank) * tree_width));
}

std::vector<std::uint32_t> Call::children() const {
  std::vector<std::uint32_t> ranks;
  for (std::uint64_t step = 1; step < span_of(rank); step *= tree_width) {
    for (std::uint64_t digit = 1; digit < tree_width && rank + digit * step < size; ++digit) {
      ranks.push_back(static_cast<std::uint32_t>(rank + digit * step));
    }
  }
  return ranks;
}

std::string NoteBoard::Slot::word() const {
  if (kind == verdict) return "verdict";
  if (round == 0) return kind == broadcast ? "call" : "part";
  return text("{}{}", kind == broadcast ? "ask" : "answer", round);
}

std::vector<NoteBoard::Slot> NoteBoard::Slot::all_of(Kind kind) {
  std::vector<Slot> slots;
  for (unsigned round = 0; round <= most_questions; ++round) slots.push_back({kind, round});
  return slots;
}

void NoteBoard::Listing::note_words(const std::function<bool(Slot)>& is_posted) {
  has_broadcast = has_broadcast || is_posted({Slot::broadcast});
  has_verdict = has_verdict || is_posted({Slot::verdict});
  while (question_count < most_questions && is_posted({Slot::broadcast, question_count + 1})) {
    ++question_count;
  }
}

} // namespace dscheckpoint::store
