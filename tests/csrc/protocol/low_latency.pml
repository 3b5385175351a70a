/* Low-latency mode: csrc/low_latency/exchange.cuh, in the order that transport/peer/low_latency.py
 * allows. Each rank calls its hooks when it likes; a blocking call is a start and its hook.
 *
 * Dispatch and combine are alike here. Header and rows share a slot and a flag, so they are one
 * cell, and a failed verdict only reads less of it. Rows that are pulled lie in the writer's slot,
 * which must be free of every reader: that is its cells with all of them. A graph that is replayed
 * between a start and its hook is a caller's error, and is left out.
 */
#include "sync.pml"

#define SLOTS 4
#define IN_FLIGHT 2

PerRank slots[RANKS * SLOTS]; /* [reader, slot].at[writer] */

#define cell(reader, writer, s) slots[reader * SLOTS + (s) % SLOTS].at[writer]
#define is_pending(s) ((s) > 0 && (pending & 1 << (s)) != 0)

active [RANKS] proctype rank() {
  byte sequence, call;
  short pending; /* a bit for each call whose second half has not run */
  bit ok;
  do
  :: d_step { /* a start; after giving up it writes nothing */
       sequence < OPERATIONS && !gave_up && !is_pending(sequence + 1 - IN_FLIGHT);
       sequence++;
       pending = pending | 1 << sequence;
       put(cell(next, me, sequence), sequence, rows_overwritten);
       put(cell(previous, me, sequence), sequence, rows_overwritten)
     }
     signal_all(data_flags, sequence)
  :: atomic { /* any second half: by its hook, by dropping its hook, or by a later start */
       pending != 0;
       do
       :: is_pending(call) -> break
       :: (pending >> (call + 1)) != 0 -> call++
       od
     }
     atomic {
       wait_for_all(data_flags, call);
       if
       :: ok ->
          take(cell(me, next, call), call, rows_not_ready);
          take(cell(me, previous, call), call, rows_not_ready)
       :: else
       fi;
       pending = pending & ~(1 << call);
       call = 0;
       ok = false
     }
  :: d_step { /* leaves, and cancels what is pending */
       sequence < OPERATIONS && may_fault;
       num_faults++;
       give_up(sequence + 1);
       pending = 0
     }
  :: (sequence == OPERATIONS || gave_up) && pending == 0 -> break
  od
}
