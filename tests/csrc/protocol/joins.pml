/* A forward pass whose kernels run beside each other: csrc/experts/joins.cuh, with the `landed`
 * flags of csrc/normal/dispatch.cu and the `finished` counts of combine.cu. Backward is the first
 * half of it.
 *
 * A process is a block, or a GEMM's cluster. It holds an SM from its start to its end, and two
 * ranks share too few SMs for any two kernels. Blocks start in any order and as late as they like,
 * which includes a GPU that runs the kernels in turn.
 *
 * Left out: weak memory ordering, the warps within a block, and what other models say of windows.
 */
#define RANKS 2
#define BLOCKS 2 /* of each kernel */
#define SMS 3
#define GROUPS 2 /* in a transfer and in the up projection, each is one task */
#define TILES 3  /* of the down projection, where the first group has two */

/* Always false. They put a name into spin's message. */
bit rows_not_ready, results_not_ready, memory_in_use, dispatch_still_runs;
#define require(condition, fault) assert((condition) || fault)

/* The GPU. */
#define DISPATCH 0
#define UP 1
#define DOWN 2
#define COMBINE 3
typedef Kernel { byte num_started, num_allowing, num_ended, next_task };
Kernel kernels[4 * RANKS];
byte free_sms = SMS;

#define own(kernel) kernels[4 * me + kernel]
#define has_ended(kernel) (own(kernel).num_ended == BLOCKS)
#define may_follow(kernel) (own(kernel).num_allowing == BLOCKS)

/* Only in the up projection does a block's number matter. The others may as well start in order. */
inline start_block(kernel, is_launched) {
  is_launched && free_sms > 0 && (kernel == UP || own(kernel).num_started == block);
  own(kernel).num_started++;
  free_sms--
}

inline draw(kernel) { task = own(kernel).next_task; own(kernel).next_task++ }

inline allow_next_kernel(kernel) {
  own(kernel).num_allowing = own(kernel).num_allowing + !allows;
  allows = true
}

inline end_block(kernel) { own(kernel).num_ended++; free_sms++ }

/* Memory. Bit g of a set is group g, or tile g. */
typedef Rank {
  bit staged, opened, combining, pushed; /* flags for the peer */
  bit gave_up, has_failed;
  byte rows, landed, results;
  byte finished[GROUPS], num_pushed
};
Rank ranks[RANKS];
#define mine ranks[me]
#define theirs ranks[1 - me]
#define up_to(last) ((2 << (last)) - 1)
#define has_all(set, members) ((set & (members)) == (members))

/* Up to FAULTS waits pass their deadline. The others have none, which would hide a deadlock. */
byte num_faults;
bit is_refused; /* the headers fail the dispatch, and so the combine, on both ranks */

inline wait_for_peer(flag) {
  if
  :: flag && !mine.gave_up -> ok = !is_refused
  :: theirs.gave_up || mine.gave_up -> ok = false; mine.gave_up = true
  :: num_faults < FAULTS && (me == 0 || num_faults > 0) ->
     num_faults++; ok = false; mine.gave_up = true
  fi
}

/* If this is a second launch, the rows are staged already, and `opened` is the second flag. */
proctype dispatch(bit me; byte block) {
  bit leads, ok, allows;
  byte task;
  atomic {
    start_block(DISPATCH, true);
    if
    :: block == 1 -> task = GROUPS; goto pulls /* a spare block, whose waits are short */
    :: skip
    fi;
    leads = !mine.opened;
    mine.opened = true;
    mine.staged = true;
    draw(DISPATCH) /* a warp that has looked for early rows holds a task while it waits */
  }
  atomic {
    wait_for_peer(theirs.staged);
    if
    :: ok -> allow_next_kernel(DISPATCH)
    :: else -> mine.has_failed = true; task = GROUPS
    fi
  }
pulls:
  do
  :: d_step {
       task < GROUPS;
       mine.rows = mine.rows | 1 << task;
       mine.landed = mine.landed | 1 << task;
       draw(DISPATCH)
     }
  :: atomic {
       task >= GROUPS && (!leads || theirs.opened || theirs.gave_up || mine.gave_up);
       allow_next_kernel(DISPATCH);
       end_block(DISPATCH);
       if
       :: has_ended(DISPATCH) -> mine.landed = up_to(GROUPS - 1)
       :: else
       fi;
       leads = false;
       task = 0;
       break
     }
  od
}

/* A row comes with the first of its token's experts, so a tile reads the earlier groups too. */
proctype up(bit me; byte block) {
  byte task;
  atomic { start_block(UP, may_follow(DISPATCH)); draw(UP) }
  do
  :: d_step {
       task < GROUPS && has_all(mine.landed, up_to(task));
       require(has_all(mine.rows, up_to(task)) || mine.has_failed, rows_not_ready);
       draw(UP)
     }
  :: atomic {
       task >= GROUPS && (block != 0 || has_ended(DISPATCH));
       end_block(UP);
       task = 0;
       break
     }
  od
}

/* Any cluster but the one that drew tile 0 may yield after any tile. */
proctype down(bit me; byte block) {
  bit allows, stays;
  byte task;
  atomic {
    start_block(DOWN, has_ended(UP));
    allow_next_kernel(DOWN);
    draw(DOWN);
    stays = task == 0
  }
  do
  :: atomic {
       task < TILES;
       mine.results = mine.results | 1 << task;
       mine.finished[task / 2]++;
       if
       :: draw(DOWN)
       :: !stays -> task = TILES
       fi
     }
  :: atomic { task >= TILES; end_block(DOWN); stays = false; task = 0; break }
  od
}

#define is_finished(last) (mine.finished[0] == 2 && (last == 0 || mine.finished[1] == 1))

proctype combine(bit me; byte block) {
  bit ok;
  byte task;
  atomic {
    start_block(COMBINE, may_follow(DOWN));
    require(has_ended(DISPATCH), dispatch_still_runs); /* which this header tells the peer */
    mine.combining = !mine.gave_up || mine.combining
  }
  atomic {
    wait_for_peer(theirs.combining);
    if
    :: ok -> draw(COMBINE)
    :: else -> task = GROUPS
    fi
  }
  do
  :: d_step {
       task < GROUPS && is_finished(task);
       require(has_all(mine.results, up_to(task + 1)), results_not_ready);
       mine.num_pushed++;
       mine.pushed = mine.num_pushed == GROUPS;
       draw(COMBINE)
     }
  :: atomic {
       task >= GROUPS && has_ended(DOWN);
       if
       :: ok -> wait_for_peer(theirs.pushed)
       :: else
       fi;
       require(has_ended(DOWN), memory_in_use); /* the sums, or NaN, may go where the GEMM reads */
       end_block(COMBINE);
       ok = false;
       task = 0;
       break
     }
  od
}

init {
  byte i;
  atomic {
    if
    :: ranks[0].staged = true; ranks[1].staged = true /* by a first launch */
    :: is_refused = true
    :: skip
    fi;
    for (i : 0 .. RANKS * BLOCKS - 1) {
      run dispatch(i / BLOCKS, i % BLOCKS);
      run up(i / BLOCKS, i % BLOCKS);
      run down(i / BLOCKS, i % BLOCKS);
      run combine(i / BLOCKS, i % BLOCKS)
    }
  }
}
