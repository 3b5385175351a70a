/* Normal mode's group flags: csrc/normal/work.cuh. Any OPERATIONS dispatches and combines in a row.
 *
 * A rank sends its groups in either order, since different warps finish them, and need not publish
 * any. Meanwhile it may read what all ranks have published. normal.pml has the rest of the steps.
 */
#include "sync.pml"

#define GROUPS 2

PerRank group_flags[GROUPS * RANKS]; /* [group, reader].at[writer] */
PerRank window[GROUPS * RANKS];      /* [group, owner].at[the peer that pulls or pushes] */

#define group_flag(g, reader, writer) group_flags[g * RANKS + reader].at[writer]
#define part(g, owner, peer) window[g * RANKS + owner].at[peer]
/* A dispatch stages in the writer's window, and a combine pushes to the reader's. */
#define pushes (combines >> s & 1)
#define owner(writer, reader) (pushes * reader + !pushes * writer)
#define rows(g, writer, reader) part(g, owner(writer, reader), owner(reader, writer))

/* Operations lay the window out differently, so a write may land on any part of it. */
#define is_current(cell) (cell == 0 || cell == s)
#define group_is_free(g, o) \
  (is_current(part(g, o, 0)) && is_current(part(g, o, 1)) && is_current(part(g, o, 2)))
#define is_free(o) (group_is_free(0, o) && group_is_free(1, o))

#define has_sent(g, writer) (group_flag(g, me, writer) >= s || flag(data_flags, me, writer) >= s)
#define all_have_sent(g) (has_sent(g, next) && has_sent(g, previous))
#define includes(last) (all_have_sent(0) && all_have_sent(last))

byte combines; /* bit s is set if operation s is one */

inline write_group(g) {
  d_step {
    require(is_free(owner(me, next)) && is_free(owner(me, previous)), rows_overwritten);
    rows(g, me, next) = s;
    rows(g, me, previous) = s
  }
}

inline signal_group(g) {
  if
  :: d_step { group_flag(g, next, me) = s; group_flag(g, previous, me) = s }
  :: skip
  fi
}

/* A task may have rows of any group up to its last. */
inline read_up_to(last) {
  do
  :: num_read <= last ->
     take(rows(num_read, next, me), s, rows_not_ready);
     take(rows(num_read, previous, me), s, rows_not_ready);
     num_read++
  :: else -> break
  od
}

/* A reader's own sends enable none of its reads, so those may as well come first. */
inline read_early() {
  if
  :: d_step { includes(0); read_up_to(0); skip }
  :: d_step { includes(1); read_up_to(1); skip }
  :: skip
  fi
}

inline send_group(g) { write_group(g); signal_group(g) }

/* Once an operation has ended, it no longer matters which flags were set. This merges states. */
inline forget_flags() {
  group_flag(0, me, next) = s;
  group_flag(0, me, previous) = s;
  group_flag(1, me, next) = s;
  group_flag(1, me, previous) = s
}

active [RANKS] proctype rank() {
  byte s = 1, num_read;
  bit ok;
  do
  :: s > OPERATIONS || gave_up -> break
  :: d_step { s <= OPERATIONS && may_fault; num_faults++; give_up(s) } /* leaves */
  :: s <= OPERATIONS && !gave_up ->
     atomic {
       if
       :: me == 0 -> combines = combines | 1 << s
       :: skip
       fi;
       signal_all(header_flags, s)
     }
     atomic { wait_for_all(header_flags, s) }
     if
     :: ok ->
        read_early();
        if
        :: send_group(0); send_group(1)
        :: send_group(1); send_group(0)
        fi;
        d_step { signal_all(data_flags, s) }
        atomic {
          wait_for_all(data_flags, s);
          if
          :: ok -> read_up_to(GROUPS - 1); forget_flags()
          :: else
          fi
        }
     :: else
     fi;
     d_step { s++; num_read = 0; ok = false }
  od
}
